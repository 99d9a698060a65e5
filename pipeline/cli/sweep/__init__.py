"""Runs the jobs of a sweep, and gives their summary and exit code."""
