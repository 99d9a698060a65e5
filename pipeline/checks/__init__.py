"""Decides whether two sets of outputs agree, and finds out why when they do not."""
