"""Engines in a form to deploy."""
