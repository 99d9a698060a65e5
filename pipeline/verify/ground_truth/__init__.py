"""Scores a model against the user's labels or the user's own metric."""
