"""Going through a step's schedule. A process runs its own entries, and a simulation all of them."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hp.compat import private
from hp.graph.program import Var
from hp.runtime.backends import distributed
from hp.runtime.context import state
from hp.runtime.rng.generators import undrawn
from hp.runtime.value import Value, blank
from hp.transforms.pipeline.schedules import FORWARD, Entry
from hp.transforms.pipeline.step import Split, Step, Task, Total, index_of
from hp.transforms.pipeline.tasks import Parcel

Table = dict[Var, torch.Tensor]
_LABEL = "hp.pipeline"


class Running:
    """One step. `shared` has the shards of what each kind of microbatch captured, and `given` each one's own."""

    def __init__(self, step: Step, shared: Mapping[Split, Table], given: Sequence[Table]) -> None:
        self.step, self.given, mesh = step, given, step.mesh
        self.backend = distributed.backend(mesh) if mesh.backend == "distributed" else None
        self.own = sorted({coords[step.axis] for coords in mesh.local_coords})
        self.shared = {split: dict(table) for split, table in shared.items()}
        self.like = torch.empty(0, device=mesh.device)
        self.totals: dict[Total, Value] = {}
        self.tables = collections.defaultdict[tuple[int, int], Table](dict)  # by index and microbatch
        self.arriving: dict[tuple[int, Var], Callable[[], None]] = {}  # by microbatch: what waits for each receipt
        self.leaving: collections.deque[Callable[[], None]] = collections.deque()

    def run(self) -> list[Value]:
        """Each microbatch's result. `totals` then has the gradients."""
        step = self.step
        # Some kernels keep what backward needs only in grad mode.
        with private.below_autograd(), torch.enable_grad(), state.set(pipelined=True):
            self._prepare()
            for entry, _, _ in step.spans:
                if (entry.stage, entry.kind) == (0, FORWARD):
                    self._draw(entry.microbatch)
                task, index = step.task(entry), entry.stage % step.ranks
                if index in self.own:
                    self._run(task, entry, index)
                elif task.sends:
                    self._start_receiving(task.sends, entry.microbatch, index)
            for wait in (*self.leaving, *self.arriving.values()):
                wait()
            return [self._result(micro) for micro in range(len(step.splits))]

    def _prepare(self) -> None:
        step = self.step
        if self.backend:  # all ranks must make a group together, though only one stage may use it
            for axes in step.axes_in_use:
                self.backend.group(axes, step.mesh.device)
        everything = {var: shard for table in self.shared.values() for var, shard in table.items()}
        once = step.once
        made = dict(zip(once.names, once.function([everything[var] for var in once.program.inputs])))
        for total in step.totals:
            self.totals[total] = blank(total.operand, self.like)
            for shard in () if total.operand.layout.is_elsewhere else self.totals[total].shards:
                shard.zero_()
        for split, table in self.shared.items():
            for found in split.hoisted:
                table.update(zip(found.arrived, map(made.__getitem__, step.hoisted[found.name])))
            for total, variables in split.totals.items():
                table.update(zip(variables, self.totals[total].shards))

    def _inputs(self, task: Task, micro: int, table: Table) -> list[torch.Tensor]:
        shared, given = self.shared[self.step.splits[micro]], self.given[micro]
        return [
            table[var] if var in table else shared[var] if var in shared else given[var] for var in task.program.inputs
        ]

    def _draw(self, micro: int) -> None:
        """Each simulated index gets the same numbers, in memory of its own."""
        early = self.step.tasks[self.step.splits[micro]][0]
        for index in self.own if early.program.kernels else ():
            with undrawn() if index != self.own[-1] else contextlib.nullcontext():
                self.tables[index, micro].update(zip(early.names, early.function(self._inputs(early, micro, {}))))

    def _run(self, task: Task, entry: Entry, index: int) -> None:
        micro = entry.microbatch
        table = self.tables[index, micro]
        for var in task.program.inputs if self.arriving else ():
            if wait := self.arriving.pop((micro, var), None):
                wait()
        inputs = self._inputs(task, micro, table)
        for var in task.done_with:
            table.pop(var, None)
        table.update(zip(task.names, task.function(inputs)))
        for parcel in task.sends:
            self._send(parcel, [table.pop(var) for var in parcel.sent], micro)

    def _send(self, parcel: Parcel, shards: list[torch.Tensor], micro: int) -> None:
        if not self.backend:
            self.tables[parcel.receiver, micro].update(zip(parcel.arrived, shards))
            return
        self.leaving.append(self.backend.send(shards[0].contiguous(), self.step.axis, parcel.receiver, _LABEL))
        if len(self.leaving) > self.step.stages:  # to let go of its memory
            self.leaving.popleft()()

    def _start_receiving(self, parcels: Sequence[Parcel], micro: int, sender: int) -> None:
        """At the sender's place in the list, so that both ends start their sends in one order."""
        for parcel in parcels:
            if self.backend and parcel.receiver in self.own:
                (var,) = parcel.arrived
                shard = self.tables[parcel.receiver, micro][var] = var.blank()
                self.arriving[micro, var] = self.backend.receive(shard, self.step.axis, sender, _LABEL)

    def _result(self, micro: int) -> Value:
        split = self.step.splits[micro]
        result: Any = blank(split.result.moved(split.result.layout), self.like)
        if (index := index_of(split.result)) in self.own:
            table = collections.ChainMap(self.tables[index, micro], self.shared[split], self.given[micro])
            for shard, var in zip(result.shards, split.micro.result.shards):
                shard.copy_(table[var])
            self.tables[index, micro].clear()
        return result
