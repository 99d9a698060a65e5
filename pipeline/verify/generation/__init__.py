"""Checks what a generative model generates against the user's own graphs on onnxruntime."""
