"""jit. Start at `jitted.py`."""

from hp.transforms.jit.jitted import Jitted, jit

__all__ = ["Jitted", "jit"]  # pickles name them here
