"""shard_map. Start at `transform.py`."""

from hp.transforms.shard_map.transform import shard_map

__all__ = ["shard_map"]  # pickles name it here
