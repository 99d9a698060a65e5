"""Compares the layers of an engine with the peak arithmetic and bandwidth of its GPU."""
