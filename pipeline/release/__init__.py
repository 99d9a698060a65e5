"""Tells whether the exports that a config asks for are current, and brings them up to date."""
