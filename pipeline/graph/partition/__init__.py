"""Divides a graph into steps, each of which becomes an engine or stays on onnxruntime."""
