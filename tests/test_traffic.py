"""The exact traffic and memory of a small Llama under each usual plan. A change to one of these must be meant."""

import collections

import pytest
import torch

import hp
from hp import P
from tests.gpu.llama import MEGATRON, Llama

BETWEEN_BLOCKS = {r"embed$|\.(out|down)$": P("x", "y")}
PLANS = {
    "data": lambda model: (None, None),
    "fsdp": lambda model: (hp.fsdp(model, "x"), None),
    "tensor": lambda model: (MEGATRON, None),
    "sequence": lambda model: (MEGATRON, BETWEEN_BLOCKS),
    "fsdp and tensor": lambda model: (hp.fsdp(model, "x", MEGATRON), None),
}


def functional_step(model):
    def step(params, ids):
        grads = torch.func.grad(lambda p: torch.func.functional_call(model, p, ids))(params)
        return {name: params[name] - 0.1 * grads[name] for name in params}

    jitted = hp.jit(step)
    return lambda ids: jitted({name: p.detach() for name, p in model.named_parameters()}, ids)


def backward(forward):
    return lambda ids: forward(ids).backward()


WAYS = {
    "eager": backward,
    "jit": lambda model: backward(hp.jit(model)),
    "inference": lambda model: torch.inference_mode()(hp.jit(model)),
    "functional": functional_step,
}


def measured(plan, way):
    """The count of each kind of collective, the bytes of all of them, and the peak that `explain` predicts."""
    mesh, model = hp.Mesh((2, 2), ("x", "y")), Llama()
    specs, outputs = PLANS[plan](model)
    run = WAYS[way](hp.distribute_module(model, mesh, specs, outputs=outputs))
    ids = hp.distribute(torch.zeros(4, 25, dtype=torch.int64), mesh, P("x"))
    peak = hp.explain(run, ids).peak_bytes
    with hp.record() as log:
        run(ids)
    counts = collections.Counter(f"{c.kind}@{''.join(c.axes)}" for c in log.collectives)
    summary = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
    return summary, sum(c.nbytes for c in log.collectives), peak


PINNED = {
    ("data", "eager"): ("13 all_reduce@x", 558088, 1296472),
    ("data", "jit"): ("3 all_reduce@x", 558088, 1674644),
    ("data", "inference"): ("2 all_reduce@x", 8, 705936),
    ("data", "functional"): ("3 all_reduce@x", 558088, 1674640),
    ("fsdp", "eager"): ("5 all_gather@x, 2 all_reduce@x, 2 reduce_scatter@x", 812552, 2502488),
    ("fsdp", "jit"): ("4 all_gather@x, 2 all_reduce@x, 2 reduce_scatter@x", 812552, 1690452),
    ("fsdp", "inference"): ("2 all_gather@x, 2 all_reduce@x", 279048, 1280912),
    ("fsdp", "functional"): ("3 all_gather@x, 2 all_reduce@x, 2 reduce_scatter@x", 812552, 1702416),
    ("tensor", "eager"): ("12 all_reduce@x, 1 all_reduce@xy, 9 all_reduce@y", 427594, 805016),
    ("tensor", "jit"): ("2 all_reduce@x, 1 all_reduce@xy, 9 all_reduce@y", 427594, 988564),
    ("tensor", "inference"): ("1 all_reduce@x, 1 all_reduce@xy, 5 all_reduce@y", 74122, 365968),
    ("tensor", "functional"): ("2 all_reduce@x, 1 all_reduce@xy, 9 all_reduce@y", 427594, 839056),
    ("sequence", "eager"): ("9 all_gather@y, 2 all_reduce@x, 4 all_reduce@xy, 4 reduce_scatter@y", 1140236, 2795928),
    ("sequence", "jit"): ("7 all_gather@y, 2 all_reduce@x, 3 all_reduce@xy, 4 reduce_scatter@y", 1140236, 1677300),
    ("sequence", "inference"): ("4 all_gather@y, 2 all_reduce@xy, 1 reduce_scatter@y", 290828, 1308048),
    ("sequence", "functional"): (
        "8 all_gather@y, 2 all_reduce@x, 3 all_reduce@xy, 4 reduce_scatter@y",
        1140236,
        1677296,
    ),
    ("fsdp and tensor", "eager"): (
        "5 all_gather@x, 1 all_reduce@x, 1 all_reduce@xy, 9 all_reduce@y, 2 reduce_scatter@x",
        555082,
        1339224,
    ),
    ("fsdp and tensor", "jit"): (
        "4 all_gather@x, 1 all_reduce@x, 1 all_reduce@xy, 9 all_reduce@y, 2 reduce_scatter@x",
        555082,
        957268,
    ),
    ("fsdp and tensor", "inference"): (
        "2 all_gather@x, 1 all_reduce@x, 1 all_reduce@xy, 5 all_reduce@y",
        213898,
        642800,
    ),
    ("fsdp and tensor", "functional"): (
        "3 all_gather@x, 1 all_reduce@x, 1 all_reduce@xy, 9 all_reduce@y, 2 reduce_scatter@x",
        555082,
        952464,
    ),
}


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other versions run other ops")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("plan", PLANS)
def test_a_step_costs_what_it_is_pinned_to(plan, way):
    assert measured(plan, way) == PINNED[plan, way]
