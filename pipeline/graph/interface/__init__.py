"""Changes what a graph takes and gives: its inputs, its outputs and its batch size."""
