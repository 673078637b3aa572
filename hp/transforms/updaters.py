"""Showing a trace's policy how the function uses optimizers, schedulers and gradient scalers."""

import contextlib
from typing import Any

from torch.amp import GradScaler
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer

from hp.compat import patches
from hp.runtime.context import state


def _get(owner: Any, name: str) -> Any:
    return state.tracer.policy.attribute(owner, name) if state.tracer else object.__getattribute__(owner, name)


def _set(owner: Any, name: str, value: Any) -> None:
    if state.tracer:
        state.tracer.policy.before_assigning(owner, name)
    object.__setattr__(owner, name, value)


def watching_updaters() -> contextlib.AbstractContextManager[None]:
    """One patch serves all policies, since threads may trace under different ones at once."""
    return patches.around_attributes([Optimizer, LRScheduler, GradScaler], _get, _set)
