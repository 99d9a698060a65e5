"""Turns a source model and its settings into an engine: calibration, conversion and TensorRT's builder."""
