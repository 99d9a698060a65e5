"""Declares every setting, with its type, default and meaning.

Hydra's schema and docs/config.md follow from this package.
"""
