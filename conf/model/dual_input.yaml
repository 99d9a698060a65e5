# Untrained sibling convolutions with 640 channels; model.width=0.1 gives 64, and 10 gives 6400.
generator: dual_input
variant: dual  # or single, shared, concat
