"""Precision, expressed in the graph: TensorRT is always given a strongly typed network."""
