"""The Python state that a traced function reads and writes."""
