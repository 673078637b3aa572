"""The law of sharding: a function gives on sharded tensors what it gives on plain ones."""

from collections.abc import Callable, Sequence
from typing import Any

import hypothesis
import torch
from hypothesis import strategies as st

from hp import trees
from hp.layout import Layout, Mesh
from hp.ops.operand import Operand
from hp.runtime import aliasing
from hp.runtime.place import gather
from hp.runtime.record import Log, record
from hp.runtime.shards import neutral
from hp.runtime.tensor import wrap
from hp.runtime.value import Plain, Value
from hp.testing import strategies
from hp.transforms.shard import shard


def placed(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    """`x` in `layout`, its pending reductions spread over the ranks so that no one term is the answer. Exact."""
    mesh, data = layout.mesh, x.detach().to(layout.mesh.device)
    shards = []
    for slot, coords in enumerate(mesh.slots(layout.axes)):
        term = data
        for axis, kind in reversed(layout.pending):
            term = _term(term, kind, coords[axis], mesh.count([axis]))
        copied = aliasing.copy(Plain(term, mesh), layout.reduced)
        shards.append(copied.shards[mesh.slot(coords, layout.split_axes) if slot else 0])
    stride = Plain(data, mesh).operand.moved(layout).stride
    return wrap(Value(Operand(layout, stride), tuple(shards))).requires_grad_(x.requires_grad)


def _term(x: torch.Tensor, kind: str, index: int, count: int) -> torch.Tensor:
    turn = (torch.arange(x.numel(), device=x.device).view(x.shape) + index) % count
    rest = torch.full_like(x, neutral(kind, x.dtype))
    if count == 1 or not x.dtype.is_signed or x.dtype.itemsize == 1 or kind in ("max", "min"):
        return torch.where(turn == 0, x, rest)
    first, second = (2 * x, -x) if kind == "sum" else (-x, -rest)
    exact = first.isfinite()
    return torch.where(turn == 0, first.where(exact, x), second.where(exact & (turn == 1), rest))


def _outcome(fn: Callable[..., Any], inputs: Any, grad: bool) -> dict[str, Any]:
    args = trees.map_tensors(lambda x: x.clone() if x.requires_grad else x, inputs)
    gpus = sorted({x.device.index for x in trees.tensors(inputs) if x.is_cuda})
    with torch.random.fork_rng(devices=gpus):
        torch.manual_seed(0)
        out = fn(*args)
        following = [torch.rand((), device=device) for device in ("cpu", *(f"cuda:{k}" for k in gpus))]
    found = {"result": out, "inputs after the call": args, "next random draw": following}
    live = [x for x in trees.tensors(out) if x.requires_grad]
    if grad and live:
        weights = [torch.linspace(0.5, 2, x.numel(), device=x.device).view(x.shape).to(x.dtype) for x in live]
        wanted = [x for x in trees.tensors(inputs) if x.requires_grad]
        loss: Any = sum((x * w).sum().real for x, w in zip(live, weights))
        found["gradients"] = torch.autograd.grad(loss, wanted, allow_unused=True) if wanted else ()
    return found


def assert_matches_on(
    fn: Callable[..., Any], inputs: Sequence[Any], layouts: Sequence[Layout], *, fallback: bool = True, **close: Any
) -> Log:
    """The law for one layout of each tensor. Gradients are compared for the inputs that require them."""
    fresh = lambda x: x.detach().clone().requires_grad_(x.requires_grad)
    want = _outcome(fn, trees.map_tensors(fresh, inputs), True)
    supply = iter(layouts)
    sharded = trees.map_tensors(lambda x: placed(x, next(supply)), inputs)
    with record() as log:
        got = _outcome(shard(layouts[0].mesh, None, None)(fn), sharded, True)
    assert got.keys() == want.keys(), f"on {list(layouts)}, only one of the sharded and the plain result requires grad"
    for what in want:
        for (path, a), (_, b) in zip(
            trees.named_leaves(got[what], what), trees.named_leaves(want[what], what), strict=True
        ):
            where = f"{path} differs from plain torch's on {list(layouts)}"
            if isinstance(b, torch.Tensor | float | complex):
                a = gather(a.detach()) if isinstance(a, torch.Tensor) else a
                loose = (
                    {"rtol": 1e-4, "atol": 1e-4}
                    if getattr(b, "dtype", None) in (None, torch.float32, torch.complex64)
                    else {}
                )
                options: Any = {"equal_nan": True, "check_device": False} | loose | close
                torch.testing.assert_close(a, b, msg=lambda text, where=where: f"{where}\n{text}", **options)  # type: ignore[misc]
            else:
                assert a == b, f"{where}: {a!r} is not {b!r}"
    assert fallback or not log.fallbacks, f"on {list(layouts)}, {sorted(set(log.fallbacks))} had no rule"
    return log


def assert_matches(
    fn: Callable[..., Any],
    *inputs: Any,
    mesh: Mesh | None = None,
    examples: int = 50,
    grad: bool = True,
    fallback: bool = True,
    **close: Any,
) -> None:
    """Assert that `fn` gives plain torch's results, writes, draws and gradients, for drawn meshes and layouts.

    >>> hp.testing.assert_matches(lambda a, b: (a @ b).relu(), torch.randn(5, 3), torch.randn(3, 4), examples=10)

    A failure is shrunk to the simplest layouts that show it. The draws are the same on every run.
    grad: compare the gradients of the floating-point inputs, where plain torch has them.
    fallback: if False, an op without a rule is a failure.
    close: `rtol` and `atol`; 1e-4 for float32, and otherwise those of `torch.testing.assert_close`.
    """
    if not trees.tensors(inputs):
        raise ValueError("there is no tensor among the inputs, so nothing to shard. Pass the tensors as arguments.")
    tracked = trees.map_tensors(
        lambda x: x.detach().requires_grad_(grad and (x.is_floating_point() or x.is_complex())), inputs
    )
    try:
        _outcome(fn, trees.map_tensors(lambda x: x.detach().clone().requires_grad_(x.requires_grad), tracked), True)
    except RuntimeError:  # plain torch has no gradient for it; any other error comes again below
        tracked = inputs if grad else tracked

    @st.composite
    def choices(draw: Any) -> list[Layout]:
        on = mesh or draw(strategies.meshes())
        return [draw(strategies.layouts(on, x.shape, x.dtype)) for x in trees.tensors(inputs)]

    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(layouts=choices())
    def law(layouts: list[Layout]) -> None:
        assert_matches_on(fn, tracked, layouts, fallback=fallback, **close)

    law()


def check_rule(op: Callable[..., Any], *inputs: Any, **options: Any) -> None:
    """Assert that `op` has a rule and that it is right, on these arguments. `options` are those of `assert_matches`.

    >>> hp.testing.check_rule(torch.ops.aten.mm, torch.randn(5, 3), torch.randn(3, 4), examples=10)
    """
    defaults: Any = {"examples": 100, "fallback": False, "grad": False}
    assert_matches(op, *inputs, **defaults | options)
