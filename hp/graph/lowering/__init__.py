"""From the graph to one rank's program."""
