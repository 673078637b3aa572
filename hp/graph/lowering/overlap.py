"""Wait for each collective as late as possible. Ranks start them in one order, but each may wait when it likes."""

from typing import Any

import torch

from hp.graph.program import Exchange, Kernel, Program, Var


def must_take_turns(a: Kernel, b: Kernel) -> bool:
    """Whether two collectives may not be in flight together: NCCL can deadlock if they are of different groups."""
    first, second = a.target.hops[0], b.target.hops[0]
    on_gpu = a.reads[0].device.type != "cpu" or b.reads[0].device.type != "cpu"
    return on_gpu and (first.source.mesh, first.axes) != (second.source.mesh, second.axes)


def wait(started: Any, *operands: Any) -> Any:
    """The operands are named so that they stay alive and unwritten until now."""
    return started()


def await_late(program: Program) -> Program:
    kernels: list[Kernel] = []
    flying: list[list[Kernel]] = []  # each a wait, and then the views of its results
    starts: dict[Kernel, Kernel] = {}  # by wait
    for kernel in program.kernels:
        reads = set(kernel.reads)
        for group in list(flying):
            needed = any(not reads.isdisjoint(member.outs) for member in group)
            if needed and kernel.is_view:
                group.append(kernel)
                break
            # Its operands live until the wait, so no more than a few are left in flight.
            crowded = isinstance(kernel.target, Exchange) and (
                (group is flying[0] and len(flying) > 1) or must_take_turns(starts[group[0]], kernel)
            )
            if needed or crowded or any(var.storage in kernel.writes for var in group[0].reads):
                kernels += group
                flying.remove(group)
        else:
            if isinstance(kernel.target, Exchange):
                handle = Var((), (), torch.uint8, torch.device("cpu"), kernel.target.buffer())
                hops = kernel.target.hops
                in_use = [] if len(hops) > 1 and hops[0].kind != "all_gather" else kernel.reads  # those are copied
                flying.append([kernel.replace(target=wait, args=(handle, *in_use))])
                kernel = starts[flying[-1][0]] = kernel.replace(out=handle)
            kernels.append(kernel)
    return Program(program.inputs, kernels + [kernel for group in flying for kernel in group], program.outputs)
