"""What outlives a run. Stored things are immutable, and appear by a rename, whole or not at all."""
