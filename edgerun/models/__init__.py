"""Adaptive networks built on `edgerun.nn`, with their data, training and scoring."""
