"""A pipeline under `explain`: one trace for each kind of microbatch, and the memory that the schedule then takes."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from hp.graph import lowering, memory
from hp.graph.program import Kernel, Program, Storage, Var, free
from hp.layout import Coords, Home
from hp.runtime.context import requested
from hp.runtime.tensor import wrap
from hp.runtime.value import blank
from hp.timing.work import Tasks, Turn, Work, works_of
from hp.transforms.explaining import Explaining, Timeline
from hp.transforms.jit.arguments import Description, signature
from hp.transforms.jit.jitted import Jitted
from hp.transforms.jit.trace import first_line
from hp.transforms.pipeline import ending, microbatch
from hp.transforms.pipeline.microbatch import NO_STAGES, REQUEST, Shared, Unpipelinable
from hp.transforms.pipeline.schedules import needed_by
from hp.transforms.pipeline.step import Split, Step, Task


def explained(
    policy: Explaining, fn: Callable[..., Any], micros: Sequence[Any], schedule: str | None, summing: Jitted
) -> torch.Tensor | None:
    """None if it would run as a plain loop."""
    with policy.standing_aside():
        try:
            step = Step(_splits(policy, fn, micros), schedule, compile=False)
        except Unpipelinable:
            return None
    totals = {total: _new(total.operand) for total in step.totals}
    policy.insert(step.collectives, _held_meanwhile(step), functools.partial(_works, step, policy.compiles_now))
    policy.timelines.append(Timeline(schedule or "forward only", step.axis, step.ranks, step.stages, step.spans))
    results = [_new(split.result.moved(split.result.layout)) for split in step.splits]
    ending.store_gradients(totals, step.leaves, summing)
    return ending.stacked(results)


def _new(operand: Any) -> torch.Tensor:
    return requested(REQUEST.name, None, lambda: wrap(blank(operand, torch.empty(0, device=operand.device))))


def _splits(policy: Explaining, fn: Callable[..., Any], micros: Sequence[Any]) -> list[Split]:
    known, splits = dict[Any, Split](), []
    for micro in micros:
        given = Description(micro)
        if (key := (*given.key, *signature(given.tensors, False))) not in known:
            known[key] = _split(policy, fn, micro, given.tensors)
        splits.append(known[key])
    return splits


def _split(policy: Explaining, fn: Callable[..., Any], micro: Any, tensors: list[torch.Tensor]) -> Split:
    tracer = policy.tracer
    own, start = set(map(tracer.symbol, tensors)), len(tracer.nodes)
    shared = lambda symbol: None if symbol in own else Shared(symbol.buffers[0], symbol)
    before, policy.guessed = policy.guessed, False
    with microbatch.tracing_one():
        microbatch.check_result(out := fn(micro))
        reads_values, policy.guessed = policy.guessed, policy.guessed or before
        if reads_values:
            raise Unpipelinable(first_line(fn), "reads a tensor's values")
        if not any(symbol.home for node in tracer.nodes[start:] for symbol in node.reads):
            raise Unpipelinable(first_line(fn), NO_STAGES)
        traced = microbatch.finished(tracer, start, out, lambda _: out.backward(), shared)
    policy.note_shares(traced.graph.nodes)
    return Split(traced, first_line(fn))


def _works(step: Step, is_compiled: bool, rank: Coords) -> list[Work | Tasks]:
    """For the model of time."""

    def of_task(task: Task) -> list[Work]:
        program = lowering.for_replay(task.program)
        return works_of(program.kernels, rank, is_compiled, program.outputs)

    tasks = {(split, *key): task for split in step.kinds for key, task in step.tasks[split][1].items()}
    position: dict[Any, int] = {span.entry: k for k, span in enumerate(step.spans)}
    turns = []
    for entry in position:
        task, after = (step.splits[entry.microbatch], entry.stage, entry.kind), needed_by(entry, step.stages)
        turns.append(Turn(entry.stage % step.ranks, task, position.get(after)))
    works: Any = {key: of_task(task) for key, task in tasks.items()}
    sends: Any = {key: [parcel.hop for parcel in task.sends] for key, task in tasks.items()}
    return [*of_task(step.once), Tasks(turns, works, sends)]


def _held_meanwhile(step: Step) -> list[Kernel]:
    """For the model of memory: the gathered weights, and a block for the most that each index holds besides."""
    once = memory.with_frees(lowering.for_replay(step.once.program))
    blocks = [Storage(peak, home=Home(step.axis, (index,))) for index, peak in enumerate(_peaks(step))]
    holding = Kernel(None, (), out=[Var((), (), torch.uint8, torch.device("cpu"), block) for block in blocks])
    held = [*blocks, *(var.storage for var in once.outputs)]
    return [*once.kernels, holding, *(Kernel(free, (storage,)) for storage in held)]


def _peaks(step: Step) -> list[int]:
    now, peaks = [0] * step.ranks, [0] * step.ranks
    costs = {split: _costs(step, split) for split in step.kinds}
    for entry, _, _ in step.spans:
        index, (peak, change) = entry.stage % step.ranks, costs[step.splits[entry.microbatch]][entry.stage, entry.kind]
        peaks[index] = max(peaks[index], now[index] + peak)
        now[index] += change
        for parcel in step.task(entry).sends:
            now[parcel.receiver] += parcel.arrived[0].storage.nbytes
    return peaks


def _size(coords: Coords, storages: Iterable[Storage]) -> int:
    return sum(storage.nbytes for storage in set(storages) if storage.is_on(coords))


def _costs(step: Step, split: Split) -> dict[tuple[int, str], tuple[int, int]]:
    """For each task, the most that it adds to a rank's memory, and what it has added by its end."""
    held = collections.defaultdict[int, dict[Var, Storage]](dict)  # by index: the microbatch's table
    rank, found = step.mesh.local_coords[0], {}
    tasks: dict[Any, Task] = step.tasks[split][1]
    for key, task in reversed(tasks.items()):
        table, coords = held[key[0] % step.ranks], rank | {step.axis: key[0] % step.ranks}
        size = functools.partial(_size, coords)
        program: Program = lowering.for_replay(task.program)
        before, given_up = size(table.values()), [table.pop(var) for var in task.done_with if var in table]
        program = memory.with_frees(program, set(given_up) - set(table.values()))
        peak = memory.peak_bytes(program, [coords]) - size(var.storage for var in program.inputs)
        homes = {var.storage for var in program.inputs}
        for name, var in zip(task.names, program.outputs):
            if var.storage not in homes or var.storage in given_up or var.storage in table.values():
                table[name] = var.storage
        for parcel in task.sends:
            for var in parcel.sent:
                table.pop(var, None)
            held[parcel.receiver].update({var: var.storage for var in parcel.arrived})
        found[key] = peak, size(table.values()) - before
    return found
