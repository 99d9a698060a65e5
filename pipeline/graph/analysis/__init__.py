"""Works out shapes, types, costs and valid input values without running a graph."""
