"""Ahead-of-time compilation of a module for the CPU, in the background and with a cache."""
