"""A whole program to look at: the graph, the tracer that records it, its passes, and the ways to run it."""
