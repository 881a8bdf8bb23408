"""Training data: synthetic scenes, augmentation, depth camera simulation, and targets from recordings."""
