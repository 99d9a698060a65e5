"""Stores engines, intermediate results and caches between runs.

Stored things are immutable, and appear by a rename, whole or not at all.
"""
