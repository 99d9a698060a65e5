"""Expresses precision in the graph, since TensorRT is always given a strongly typed network."""
