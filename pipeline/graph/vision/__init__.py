"""Holds the work around a model: reading images, and the operators of preprocessing and postprocessing."""
