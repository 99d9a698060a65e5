"""Compares a graph or an engine with the source model, and repairs one that does not match."""
