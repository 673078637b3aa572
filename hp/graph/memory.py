"""The one model of memory: a kernel allocates its results, and a `free` kernel releases them.

In an eager run the tracer notes when Python lets go of each tensor. A replay frees each at its last use.
"""

from collections.abc import Collection, Iterator, Sequence

from hp.graph.program import Exchange, Kernel, Program, Storage, free
from hp.layout import Coords


def with_frees(program: Program, given_up: Collection[Storage] = ()) -> Program:
    """The program as a replay runs it. `given_up` has the memory of the inputs that its caller doesn't keep."""
    lasting = {var.storage for var in program.inputs}.difference(given_up) | {var.storage for var in program.outputs}
    last = {var.storage: kernel for kernel, dead in program.last_uses().items() for var in dead}
    freed: dict[Kernel, list[Kernel]] = {kernel: [] for kernel in program.kernels}
    for storage in last.keys() - lasting:
        freed[last[storage]].append(Kernel(free, (storage,)))
    return Program(program.inputs, [k for kernel, frees in freed.items() for k in (kernel, *frees)], program.outputs)


def _changes(program: Program) -> Iterator[tuple[Storage, int]]:
    """Each allocation (+1) and release (-1)."""
    held = {var.storage for var in program.inputs}
    yield from ((storage, 1) for storage in held)
    for kernel in program.kernels:
        for storage in {var.storage for var in kernel.outs} - held:
            held.add(storage)
            yield storage, 1
        if kernel.target is free and kernel.args[0] in held:
            held.remove(kernel.args[0])
            yield kernel.args[0], -1
        elif isinstance(kernel.target, Exchange) and isinstance(kernel.out, list):  # it is waited for at once
            yield (buffer := kernel.target.buffer()), 1
            yield buffer, -1


def peak_bytes(program: Program, ranks: Sequence[Coords]) -> int:
    """The most that one of these ranks holds at a time, inputs included."""
    changes, peak = list(_changes(program)), 0
    for rank in ranks:
        now = 0
        for storage, change in changes:
            if storage.is_on(rank):
                now += change * storage.nbytes
                peak = max(peak, now)
    return peak
