"""Reads and writes ONNX files, and brings a model into the form that the other passes expect."""
