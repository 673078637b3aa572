"""What is remembered of one call holds for the next: of a pointwise op at any size, and of a kernel in a trace."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import hp
from hp.ops import meta, patterns
from hp.ops.operand import Operand
from hp.ops.schema import schema_of
from tests.helpers import assert_equal, line, put

aten = torch.ops.aten
DIMS = st.lists(st.sampled_from(["dense", "dense", "one", "expanded", "stepped"]), min_size=4, max_size=4)
OPERANDS = st.tuples(DIMS, st.permutations(range(4)), st.sampled_from([torch.float32, torch.int64]), st.integers(0, 4))


def operand(sizes, dims, order, dtype, dropped):
    stored = [{"dense": n, "stepped": 2 * n}.get(kind, 1) for n, kind in zip(sizes, dims)]
    x = torch.empty_permuted(stored, order, dtype=dtype)
    x = x[tuple(slice(None, None, 2 if kind == "stepped" else 1) for kind in dims)]
    x = x.expand([1 if kind == "one" else n for n, kind in zip(sizes, dims)])[(0,) * dropped]
    return Operand(hp.Layout(line(), x.shape, hp.P(), dtype), x.stride())


@given(st.sampled_from([aten.mul.Tensor, aten.gt.Tensor, aten.clone.default, aten.exp.default]), OPERANDS, OPERANDS)
def test_a_pattern_gives_what_the_fake_kernel_would(op, first, second):
    def result(sizes):
        schema = schema_of(op)
        operands = [operand(sizes, *spec) for spec in (first, second)][: len(schema.tensors)]
        out = meta.shapes(schema, schema.bind(operands, {}))
        return out.shape, out.stride(), out.dtype

    result((2, 3, 4, 5))
    recalled = result((7, 2, 6, 3))
    patterns._known.clear()
    assert recalled == result((7, 2, 6, 3))


def test_a_second_trace_aliases_as_the_first_did():
    def fn(x):
        first, second = x.split(2, 1)
        first.mul_(2).add_(second.t().t())
        return first, second.clone(), x + 1, x.int() * 2, x.int() * 2.0

    for _ in range(2):
        plain = torch.randn(4, 4)
        got, want = hp.jit(fn)(x := put(plain.clone(), "x")), fn(plain)
        got[0].add_(1), want[0].add_(1), got[1].zero_(), want[1].zero_()
        assert_equal((got, x), (want, plain))
