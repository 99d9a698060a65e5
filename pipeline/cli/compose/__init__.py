"""Composes overrides and YAML files into plain values, through Hydra."""
