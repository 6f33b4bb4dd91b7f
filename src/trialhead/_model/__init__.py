"""Events, specs, resources and errors. No I/O."""
