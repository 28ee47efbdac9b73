"""Sensor frames for training and scoring: readers, simulated streets and corruptions. NumPy only."""
