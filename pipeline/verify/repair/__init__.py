"""Finds why a build or a check failed, and the settings under which it passes."""
