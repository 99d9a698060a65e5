"""Runs and times engines. `Engine` and `open_engine` are the public API."""
