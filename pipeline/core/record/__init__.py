"""Defines the types of a run's record.

A field that has a default is left out of run.json while it holds that default.
"""
