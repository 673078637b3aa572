"""Checkpoints that any mesh can read."""

from hp.checkpoint.loading import load
from hp.checkpoint.saving import save

__all__ = ["load", "save"]
