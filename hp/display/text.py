"""Pictures for a terminal."""

from hp.runtime.tensor import ShardedTensor


def tensor_repr(x: ShardedTensor) -> str:
    return f"ShardedTensor({x._value.layout})"
