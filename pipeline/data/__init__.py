"""Reads the user's inputs and labels, and makes batches of them that fit a model."""
