"""Readers and writers for images, calibration files, datasets, bags, point clouds and visualizations."""
