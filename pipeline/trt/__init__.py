"""Wraps tensorrt and tensorrt_rtx, which no other package imports. Neither is loaded before `library.load`."""
