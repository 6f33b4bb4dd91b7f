"""What a run is set up with: `trialhead.init`, its env file, and where the run is stored."""
