# The quickest build, for trying things out.
optimization_level: 0
