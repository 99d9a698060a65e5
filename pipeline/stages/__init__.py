"""Holds the stages of a run.

Each has a frozen `Spec`, and a `run` that takes one and returns a frozen result.
"""
