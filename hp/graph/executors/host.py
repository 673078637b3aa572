"""Taking the host's work out of a GPU's program, since a CUDA graph would do that work only once.

It is small things, which never wait for the GPU: a constant, the key of a sharded draw, a learning rate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hp.compat.private import Op
from hp.graph.lowering.simplify import prune
from hp.graph.program import Kernel, Program, Storage, Var, mapped
from hp.ops.schema import schema_of

aten = torch.ops.aten
_EFFICIENT = aten._scaled_dot_product_efficient_attention.default
_EFFICIENT_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
# With the pointwise ops, these take a host tensor as they would its copy on the GPU.
_TAKE_EITHER = ("copy", "fill", "masked_fill", "index", "index_put")


class Parts(NamedTuple):
    """`host` runs first. It takes the whole program's inputs, and its outputs are the inputs of `device`."""

    host: Program
    device: Program
    host_results: list[int]  # for the last of the host's outputs: their positions among the whole program's


def is_on_host(item: Var | torch.Tensor) -> bool:
    return item.device.type == "cpu"


def tensors_of(kernel: Kernel) -> list[Any]:
    """Its variables and constants."""
    constants: list[torch.Tensor] = []
    mapped(constants.append, (kernel.args, kernel.kwargs), torch.Tensor)
    return [*kernel.reads, *constants, *kernel.outs]


def _without_idle_seeds(program: Program) -> Program:
    """Efficient attention hands its seed to its backward on the host. Without dropout, nobody reads it."""
    kernels = []
    for kernel in program.kernels:
        if kernel.target in (_EFFICIENT, _EFFICIENT_BACKWARD):
            if not schema_of(kernel.target).bind(kernel.args, kernel.kwargs)["dropout_p"]:
                if kernel.target is _EFFICIENT:
                    seeds, kernel = kernel.out[2:], kernel.replace(out=(*kernel.out[:2], None, None))
                else:
                    seeds = [seed.apart(device=kernel.args[0].device) for seed in kernel.args[7:9]]
                    kernel = kernel.replace(args=(*kernel.args[:7], *seeds, *kernel.args[9:]))
                kernels += [Kernel(aten.zeros.default, ([],), {"dtype": s.dtype, "device": s.device}, s) for s in seeds]
        kernels.append(kernel)
    return prune(Program(program.inputs, kernels, program.outputs))


def _takes_uploads(kernel: Kernel) -> bool:
    if not isinstance(kernel.target, Op) or any(map(is_on_host, kernel.outs)):
        return False
    if any(is_on_host(var) and var.storage in kernel.writes for var in kernel.reads):
        return False
    return torch.Tag.pointwise in kernel.target.tags or schema_of(kernel.target).name.removesuffix("_") in _TAKE_EITHER


def split(program: Program) -> Parts:
    """Whatever is left on the host in the `device` part depends on the GPU, or can't do without a host tensor."""
    program = _without_idle_seeds(program)
    early = {var.storage for var in program.inputs if is_on_host(var)}  # what the host has without the GPU's help
    callers = {var.storage for var in program.inputs}
    host: list[Kernel] = []
    device: list[Kernel] = []
    held_back: set[Storage] = set()  # host memory that the device part uses, so that the order must stay
    for kernel in program.kernels:
        is_free = lambda var: var.storage in early and var.storage not in held_back
        gpu = next((x.device for x in tensors_of(kernel) if not is_on_host(x)), None)
        is_upload = kernel.target is aten._to_copy.default and is_free(kernel.args[0])
        if isinstance(kernel.target, Op) and (is_upload or not gpu) and all(map(is_free, kernel.reads)):
            if is_upload and kernel.args[0].storage not in callers:  # only the caller's memory may be pinned
                kernel = kernel.replace(kwargs=kernel.kwargs | {"non_blocking": True})
            host.append(kernel)
            early.update(var.storage for var in kernel.outs if is_on_host(var))
            continue
        if gpu and _takes_uploads(kernel):
            uploads = {var: var.apart(device=gpu) for var in kernel.reads if is_free(var)}
            for var, upload in uploads.items():
                options = {"device": gpu, "non_blocking": var.storage not in callers}
                host.append(Kernel(aten._to_copy.default, (var,), options, upload))
            kernel = kernel.reading(uploads)
        held_back.update(var.storage for var in kernel.reads if is_on_host(var))
        device.append(kernel)
    return _parts(program, host, device)


def _parts(program: Program, host: list[Kernel], device: list[Kernel]) -> Parts:
    made = {var for kernel in device for var in kernel.outs}
    handed = list(dict.fromkeys(var for kernel in device for var in kernel.reads if var not in made))
    positions = [k for k, var in enumerate(program.outputs) if var not in made]
    first = Program(program.inputs, host, handed + [program.outputs[k] for k in positions])
    return Parts(first, Program(handed, device, [var for var in program.outputs if var in made]), positions)


def joined(parts: Parts, host: Callable[..., Any], device: Callable[..., Any]) -> Callable[..., Any]:
    """A function for the whole program, from one for each part."""
    handed = len(parts.device.inputs)

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        early = host(inputs)
        results = list(device(early[:handed]))
        for position, result in zip(parts.host_results, early[handed:]):
            results.insert(position, result)
        return results

    return run
