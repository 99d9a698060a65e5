"""Runs a model that is several graphs: each part as a single model, and then the whole."""
