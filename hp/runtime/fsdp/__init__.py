"""FSDP without jit: a distributed module's weights are gathered, and their gradients reduced, a layer at a time.

Both only save collectives. Ops have the same plans and results as on tensors that belong to no module.
"""
