"""Random numbers that ignore the layout: drawn whole and then cut, or by a counter for each element."""
