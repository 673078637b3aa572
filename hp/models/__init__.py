"""Sharding a torch.nn.Module, and plans for it."""
