"""hp beside hand-written code and torch's own tools. `python -m benchmarks` runs them all."""
