"""The update: batches, losses, the optimiser, sharding and checkpoints."""
