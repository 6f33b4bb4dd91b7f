"""What each rank of the gang runs. It imports torch, so the driver must not import it."""
