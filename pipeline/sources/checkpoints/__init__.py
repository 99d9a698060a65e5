"""Converts PyTorch checkpoints to ONNX.

`worker` and the modules that it loads import torch, and run only in a child process.
"""
