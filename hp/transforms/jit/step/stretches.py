"""Cutting a step's trace into stretches, and noting what a replay must do at the end of each."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hp.compat import private
from hp.graph.graph import Symbol
from hp.graph.tracer import Tracer
from hp.runtime.tensor import ShardedTensor
from hp.runtime.value import count_write
from hp.transforms.jit.outputs import Outputs
from hp.transforms.jit.step.grads import Change, Grads


@dataclasses.dataclass(frozen=True)
class Stretch:
    end: int  # the position after its last node
    fallbacks: int  # and after its last fallback
    reads: int  # of a `.grad`, up to its end
    known: list[torch.Tensor]  # the tensors that the caller has by then: inputs, and gradients from earlier stretches
    written: list[torch.Tensor]  # those among them to which it writes
    bumped: list[torch.Tensor]  # and whose version it raises
    made: list[torch.Tensor]  # the function's results, if it is the last, and then the new gradients
    symbols: list[Symbol]  # of those
    outputs: Outputs  # how to make them again
    changes: list[Change]
    call: Any  # what is deferred to its end, or None


@contextlib.contextmanager
def _before_changes(changes: list[Change]) -> Iterator[None]:
    """As a replay has the gradients when it makes a stretch's outputs."""
    kept = [(change.kept, change.kept[0]._value) for change in changes if change.kept]
    for (grad, old), _ in kept:
        grad._value = old
    yield
    for (grad, _), new in kept:
        grad._value = new


class Stretches:
    def __init__(self, tracer: Tracer, grads: Grads) -> None:
        self.tracer, self.grads = tracer, grads
        self.arguments: list[torch.Tensor] = []
        self.closed: list[Stretch] = []
        self._counts: dict[int, tuple[int, int]] = {}  # by id: a tensor's writes and version after the last cut

    def cut(self, call: Any, updated: Sequence[torch.Tensor] = (), results: Sequence[torch.Tensor] = ()) -> None:
        """`updated` has the parameters whose version `call` raises."""
        tracer, changes = self.tracer, self.grads.changes()
        made = [*results, *(change.grad for change in changes if change.grad is not None)]
        for x in made:
            tracer.stand_ins.adopt(x)
        known = self._known()
        with _before_changes(changes):
            outputs, symbols = Outputs(tracer, made, known), list(map(tracer.symbol, made))
        counts = [(self._count(x), self._counts.get(id(x)) or self._first_count(x)) for x in known]
        written = [x for x, (new, old) in zip(known, counts) if new[0] != old[0]]
        bumped = [x for x, (new, old) in zip(known, counts) if new[1] != old[1]]
        ends = len(tracer.nodes), len(tracer.log.fallbacks), self.grads.reads
        self.closed.append(Stretch(*ends, known, written, bumped, made, symbols, outputs, changes, call))
        if call:
            self._overwrite(updated)

    def _known(self) -> list[torch.Tensor]:
        captured = (x for x, _ in self.tracer.captured.values())
        incoming = (owner.stand_in for owner in self.grads.owners.values() if owner.stand_in is not None)
        installed = (c.grad for s in self.closed for c in s.changes if c.grad is not None and not c.kept)
        return list({id(x): x for x in (*self.arguments, *captured, *incoming, *installed)}.values())

    def _count(self, x: torch.Tensor) -> tuple[int, int]:
        with private.no_torch_function_at_all():
            return x._value.memory.writes if isinstance(x, ShardedTensor) else 0, private.version(x)

    def _first_count(self, x: torch.Tensor) -> tuple[int, int]:
        return 0, self.tracer.stand_ins.versions.get(id(x), 0)

    def _overwrite(self, updated: Sequence[torch.Tensor]) -> None:
        """The call may write to anything that it can reach, so no copy made before it is good afterwards."""
        known = self._known()
        with private.no_torch_function_at_all():
            torch.autograd.graph.increment_version(updated)
            for x in known:
                if isinstance(x, ShardedTensor):
                    x._value.memory.writes += 1
                else:
                    count_write(self.tracer.stand_ins.adopt(x))
        self._counts = {id(x): self._count(x) for x in known}
