"""Choice: what `auto` returns."""

import dataclasses
from typing import Any, NamedTuple

from hp.layout import P
from hp.timing.clock import Timing


class RunnerUp(NamedTuple):
    description: str
    seconds: float
    peak_bytes: int
    reason: str  # for which it lost


@dataclasses.dataclass(frozen=True, repr=False)
class Choice:
    """A mesh and a plan for a step, as `hp.auto` has chosen them. It prints as code to paste.

    >>> x, w = torch.empty(1 << 16, 4096, device="meta"), torch.empty(4096, 4096, device="meta")
    >>> choice = hp.auto(torch.matmul, x, w, mesh=8, hardware=hp.Hardware.named("h100"))
    >>> mesh = hp.Mesh(choice.shape, choice.axis_names)
    >>> step = hp.jit(hp.shard(mesh, choice.in_specs, choice.out_specs)(torch.matmul))

    plan, outputs: for `hp.distribute_module(module, mesh, choice.plan, outputs=choice.outputs)`.
    seconds, peak_bytes: of a steady step under `jit`, on the busiest rank. `timing` has the time by source line.
    """

    shape: tuple[int, ...]
    axis_names: tuple[str, ...]
    in_specs: tuple[Any, ...]
    out_specs: Any
    plan: dict[str, P]
    outputs: dict[str, P]
    seconds: float
    peak_bytes: int
    timing: Timing
    description: str
    runners_up: tuple[RunnerUp, ...]
    _mesh_options: dict[str, Any]  # for the printed code

    def __repr__(self) -> str:
        from hp.display import choices

        return choices.text(self)
