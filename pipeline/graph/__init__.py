"""ONNX graphs. Nothing here knows TensorRT or Hydra."""
