"""Generates tokens with a fixed-cache decoder, on TensorRT or on onnxruntime."""
