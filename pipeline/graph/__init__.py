"""Reads, analyses and edits ONNX graphs. Nothing here knows TensorRT or Hydra."""
