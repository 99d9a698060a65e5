"""Provides what every other package needs: errors, units, files, processes and platform calls."""
