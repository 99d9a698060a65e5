"""The stages, each of which takes a job and returns a result for its record."""
