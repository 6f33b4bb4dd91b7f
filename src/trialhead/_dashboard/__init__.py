"""The page behind `trialhead dashboard` and `trialhead report`. Nothing here is public."""
