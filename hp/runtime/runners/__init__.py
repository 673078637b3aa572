"""The ways to run an op on sharded tensors. `calls.py` chooses among them."""
