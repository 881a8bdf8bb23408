"""`hcgnet train`: configuration, objectives, optimizer, checkpoints and the training loop."""
