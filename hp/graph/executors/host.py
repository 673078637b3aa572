"""Taking the host's work out of a GPU's program, since a CUDA graph would do that work only once.

It is small things, which never wait for the GPU: a constant, the key of a sharded draw, a learning rate.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hp.compat.private import Op
from hp.graph.lowering.simplify import prune
from hp.graph.program import Node, Program, Storage, Var, mapped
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


def tensors_of(node: Node) -> list[Any]:
    """Its variables and constants."""
    constants: list[torch.Tensor] = []
    mapped(constants.append, (node.args, node.kwargs), torch.Tensor)
    return [*node.reads, *constants, *node.outs]


def _twin(var: Var, device: torch.device) -> Var:
    return dataclasses.replace(var, device=device, storage=Storage(var.storage.nbytes), offset=0)


def _zero(var: Var, beside: Node) -> Node:
    return Node(aten.zeros.default, ([],), {"dtype": var.dtype, "device": var.device}, var, beside.step)


def _without_idle_seeds(program: Program) -> Program:
    """Efficient attention hands its seed to its backward on the host. Without dropout, nobody reads it."""
    nodes = []
    for node in program.nodes:
        if node.target in (_EFFICIENT, _EFFICIENT_BACKWARD):
            if not schema_of(node.target).bind(node.args, node.kwargs)["dropout_p"]:
                if node.target is _EFFICIENT:
                    seeds, node = node.out[2:], node.replace(out=(*node.out[:2], None, None))
                else:
                    seeds = [_twin(seed, node.args[0].device) for seed in node.args[7:9]]
                    node = node.replace(args=(*node.args[:7], *seeds, *node.args[9:]))
                nodes += [_zero(seed, node) for seed in seeds]
        nodes.append(node)
    return prune(Program(program.inputs, nodes, program.outputs), None)


def _takes_uploads(node: Node) -> bool:
    if not isinstance(node.target, Op) or any(map(is_on_host, node.outs)):
        return False
    if any(is_on_host(var) and var.storage in node.writes for var in node.reads):
        return False
    return torch.Tag.pointwise in node.target.tags or schema_of(node.target).name.removesuffix("_") in _TAKE_EITHER


def split(program: Program) -> Parts:
    """Whatever is left on the host in the `device` part depends on the GPU, or can't do without a host tensor."""
    program = _without_idle_seeds(program)
    early = {var.storage for var in program.inputs if is_on_host(var)}  # what the host has without the GPU's help
    callers = {var.storage for var in program.inputs}
    host: list[Node] = []
    device: list[Node] = []
    held_back: set[Storage] = set()  # host memory that the device part uses, so that the order must stay
    for node in program.nodes:
        is_free = lambda var: var.storage in early and var.storage not in held_back
        gpu = next((x.device for x in tensors_of(node) if not is_on_host(x)), None)
        is_upload = node.target is aten._to_copy.default and is_free(node.args[0])
        if isinstance(node.target, Op) and (is_upload or not gpu) and all(map(is_free, node.reads)):
            if is_upload and node.args[0].storage not in callers:  # only the caller's memory may be pinned
                node = node.replace(kwargs=node.kwargs | {"non_blocking": True})
            host.append(node)
            early.update(var.storage for var in node.outs if is_on_host(var))
            continue
        if gpu and _takes_uploads(node):
            uploads = {var: _twin(var, gpu) for var in node.reads if is_free(var)}
            for var, twin in uploads.items():
                options = {"device": gpu, "non_blocking": var.storage not in callers}
                host.append(Node(aten._to_copy.default, (var,), options, twin, node.step))
            args, kwargs = mapped(lambda var, uploads=uploads: uploads.get(var, var), (node.args, node.kwargs))  # type: ignore[misc]
            node = node.replace(args=args, kwargs=kwargs)
        held_back.update(var.storage for var in node.reads if is_on_host(var))
        device.append(node)
    return _parts(program, host, device)


def _parts(program: Program, host: list[Node], device: list[Node]) -> Parts:
    made = {var for node in device for var in node.outs}
    handed = list(dict.fromkeys(var for node in device for var in node.reads if var not in made))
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
