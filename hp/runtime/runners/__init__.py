"""The ways to run an op on sharded tensors. `first_call.py` chooses among them."""
