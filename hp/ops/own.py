"""Defining hp's own ops. As ops, they can have rules, be traced, and be replayed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_LIBRARY = torch.library.Library("hp", "FRAGMENT")


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[torch.Tag] = ()) -> Any:
    """`torch.ops.hp.<name>`, for any device. Unlike `torch.library.custom_op`, it adds no Python to a call."""
    name = _LIBRARY.define(schema, tags=tuple(tags))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hp::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.hp, name).default
