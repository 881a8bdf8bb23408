"""Metrics, evaluation protocols, baselines and the speed benchmark."""
