"""Writes a layer in other forms that compute the same values, so that timing can choose among them.

A form is a composition of a few general transformations. `catalog.py` is the entry point.
"""
