"""Describes a model's inputs and outputs and their sizes, in plain types that need no ONNX import."""
