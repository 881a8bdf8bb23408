"""Errors, array types, depth units, devices and image operations that every other package may import."""
