# The longest search for fast kernels.
optimization_level: 5
