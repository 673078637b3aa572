"""Each op's rule as a pure function: `hp.ops.<name>(layouts, static_args) -> out_layouts`.

>>> mesh = hp.Mesh((4,), ("tp",))
>>> a, b = hp.Layout(mesh, (8, 16), hp.P(None, "tp")), hp.Layout(mesh, (16, 4), hp.P())
>>> hp.ops.mm((a, b), {})
(f32[8, 4]{sum@tp},)
>>> hp.ops.mm.plan((a, b), {}).in_layouts
(f32[8, 16@tp], f32[16@tp, 4])
"""

from collections.abc import Callable
from typing import Any

from hp.ops import rules

__all__ = ["rules"]

# Ops made of others need the interpreter, so `transforms` supplies the look-up.
_resolvers: list[Callable[[str], Any]] = []


def __getattr__(name: str) -> Any:
    for resolve in _resolvers:
        return resolve(name)
    raise AttributeError(name)
