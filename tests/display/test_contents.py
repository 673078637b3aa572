"""A tensor's repr."""

import re

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import hp
import hp.testing
from hp import P
from tests.helpers import line, put, square


def values(x):
    return repr(x).partition("\n")[2]


@hypothesis.given(st.data(), st.sampled_from([(), (0, 3), (7,), (6, 12), (1200,), (36, 40), (2, 24, 30)]))
def test_a_simulated_tensor_prints_as_the_plain_one_does(data, shape):
    layout = data.draw(hp.testing.layouts(data.draw(hp.testing.meshes()), shape, torch.float32)).reduced
    plain = torch.randn(shape)
    assert repr(hp.distribute(plain, layout.mesh, layout.spec)) == f"ShardedTensor({layout})\n{plain!r}"


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64])
def test_any_dtype_prints(dtype):
    plain = torch.arange(6.0).to(dtype)
    assert values(put(plain, "x")) == repr(plain)


def test_views_print_their_own_values():
    plain = torch.randn(6, 4, dtype=torch.complex64)
    for view in (torch.t, torch.conj, lambda x: x.conj().imag, lambda x: x[3], lambda x: x[1:, None].expand(5, 2, 4)):
        assert values(view(put(plain, "x"))) == repr(view(plain))


def test_torchs_print_options_hold_and_are_left_alone():
    plain = torch.randn(9, 9)
    torch.set_printoptions(precision=2, threshold=10, edgeitems=1)
    try:
        before = repr(plain), repr(plain[0])
        assert values(put(plain, "x")) == before[0] and (repr(plain), repr(plain[0])) == before
    finally:
        torch.set_printoptions(profile="default")


def test_a_huge_tensor_is_not_assembled():
    x = put(torch.ones(8, 1), "x").expand(8, 10**12)
    assert values(x) == repr(torch.ones(8, 1).expand(8, 10**12))


def test_pending_terms_are_not_passed_off_as_the_value():
    x = hp.from_local(
        [torch.tensor([1]), torch.tensor([2])], hp.Layout(hp.Mesh(2, "x"), (1,), P(partial="x"), torch.int64)
    )
    assert repr(x) == "ShardedTensor(i64[1]{sum@x})\nthe term at x=0:\ntensor([1])\nthe term at x=1:\ntensor([2])"
    assert repr(put(torch.ones(40), partial="x")).endswith("and 3 more")


def test_a_real_rank_shows_what_it_holds(gloo):
    rank, plain = line().local_coords[0]["x"], torch.arange(8)
    x, mine = put(plain, "x"), plain[2 * rank : 2 * rank + 2]
    assert values(x) == f"rank {rank} holds [{2 * rank}:{2 * rank + 2}]:\n{mine!r}"
    assert values(x[5]) == ("tensor(5)" if rank == 2 else "no values here: they are at x=2, and are fetched when read")
    assert values(put(plain)) == repr(plain)
    assert "holds one term of [0:8]" in repr(put(plain, partial="x"))
    assert "holds [2 interleaved]" in repr(put(plain, hp.Interleaved("x", 2)))


def test_nothing_is_sent_even_if_one_rank_prints(backend):
    x = put(torch.arange(30.0).view(5, 6), "x", "y", mesh=square())
    with hp.record() as log:
        tensors = [x, x[3], x.sum(0), x.view(3, 10)]
        if square().is_main:
            assert all(repr(t) and f"{t}" and t._repr_html_() for t in tensors)
    assert not log.collectives and x.sum().item() == 435


def test_a_stale_view_shows_no_old_values():
    x = put(torch.zeros(4, 6), None, "x")
    view = x.view(3, 8)
    assert "no values yet" in repr(view) and not view.any()
    assert values(view) == repr(torch.zeros(3, 8))
    x += 1
    assert "no values yet" in repr(view)


def test_autograd_and_parameters_show():
    x = put(torch.ones(4, requires_grad=True), "x")
    assert repr(x).startswith("ShardedTensor(f32[4@x], requires_grad=True)\n")
    assert repr(x * 2).startswith("ShardedTensor(f32[4@x], grad_fn=<MulBackward0>)\n")
    assert repr(torch.nn.Parameter(x)).startswith("Parameter(f32[4@x], requires_grad=True)\n")
    base = x * 2
    view = base[1:]
    with torch.no_grad():
        detached = base[1:]
    base.mul_(3)
    assert "grad_fn" in repr(view) and "Invalid" in repr(detached)
    view.sum().backward()
    assert x.grad.tolist() == [0, 6, 6, 6]


def test_a_meta_tensor_says_so():
    with torch.device("meta"):
        layer = hp.distribute_module(torch.nn.Linear(4, 8), hp.Mesh(4096, "x", backend="abstract"), {"weight": P("x")})
    assert values(layer.weight) == "no values: it is on the meta device"


def test_printing_changes_no_trace():
    x, outside, seen = put(torch.ones(4), "x"), put(torch.ones(4), "x"), []

    def loud(x):
        seen.extend([repr(x), repr(outside)])
        hp.show(x)
        return x.sum()

    code = lambda fn: re.sub("#.*", "", str(hp.jit(fn).program(x)))
    assert code(loud) == code(lambda x: x.sum())
    assert len(hp.explain(loud, x).ops) == 1
    assert set(seen) == {"ShardedTensor(f32[4@x])\nno values: it is being traced"}


def test_inside_transforms():
    x, seen = put(torch.arange(4.0), "x"), []

    def loud(x):
        seen.append(repr(x))
        return x.sin()

    with hp.record() as log:
        hp.shard_map(line(), P("x"), P("x"))(loud)(x)
        torch.func.vmap(torch.func.grad(loud))(x)
    assert seen[0].startswith("ShardedTensor(f32[1], inside shard_map)\nrank 0 holds:\ntensor([0.])\nrank 1 holds:")
    assert "ShardedTensor(f32[4@x]" in seen[1] and "[0., 1., 2., 3.]" in seen[1] and not log.collectives
