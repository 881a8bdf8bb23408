"""Filters on depth tensors, in meters with NaN for invalid."""
