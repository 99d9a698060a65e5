"""Writes engines in a form to deploy."""
