"""Views and writes, beside plain torch."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import hp
from hp import P
from hp.testing import layouts
from hp.testing.laws import placed
from tests.helpers import assert_equal, line, put, traffic

VIEWS = {
    "select": lambda x, n: x.select(n % x.ndim, n % x.shape[n % x.ndim]),
    "slice": lambda x, n: x[n % 3 :],
    "step": lambda x, n: x[..., n % 2 :: 1 + n % 3],
    "transpose": lambda x, n: x.transpose(0, -1),
    "flatten": lambda x, n: x.reshape(-1),
    "regroup": lambda x, n: x.reshape(2 + n % 3, -1),
    "unsqueeze": lambda x, n: x.unsqueeze(n % (x.ndim + 1)),
    "squeeze": lambda x, n: x.squeeze(),
    "diagonal": lambda x, n: x.diagonal(n % 2),
    "chunk": lambda x, n: x.chunk(2, -1)[-1],
    "unbind": lambda x, n: x.unbind(-1)[n % x.shape[-1]],
    "unfold": lambda x, n: x.unfold(0, 2, 2),
    "expand": lambda x, n: x.expand(2, *x.shape),
    "as_strided": lambda x, n: x.as_strided(x.shape[:1], x.stride()[:1]),
    "data": lambda x, n: x.data,
    "clone": lambda x, n: x.clone(),
    "contiguous": lambda x, n: x.contiguous(),
    "negated": lambda x, n: -x,
}
WRITES = {
    "add_": lambda x, v, n: x.add_(v),
    "add a number": lambda x, v, n: x.add_(n),
    "neg_": lambda x, v, n: x.mul_(-1),
    "clamp_": lambda x, v, n: x.clamp_(max=n),
    "copy_": lambda x, v, n: x.copy_(v),
    "fill_": lambda x, v, n: x.fill_(n),
    "out": lambda x, v, n: torch.add(v, n, out=x),
    "set row": lambda x, v, n: x.__setitem__(-1, v[0]),
    "set slice": lambda x, v, n: x.__setitem__(slice(1, None, 1 + n % 2), n),
    "set list": lambda x, v, n: x.__setitem__([0, -1], n),
    "set mask": lambda x, v, n: x.__setitem__(v > 2, n),
    "foreach": lambda x, v, n: torch._foreach_add_([x], [v]),
    "t_": lambda x, v, n: x.t_(),
    "unsqueeze_": lambda x, v, n: x.unsqueeze_(0),
    "squeeze_": lambda x, v, n: x.squeeze_(),
}
numbers = st.integers(0, 11)


class Program(RuleBasedStateMachine):
    @initialize(layout=layouts(shape=(4, 6)))
    def start(self, layout):
        plain = torch.arange(24.0).view(4, 6)
        self.mesh, self.pairs = layout.mesh, [(plain, placed(plain, layout))]

    @rule(which=numbers, name=st.sampled_from(list(VIEWS)), n=numbers)
    def view(self, which, name, n):
        plain, sharded = self.pairs[which % len(self.pairs)]
        try:
            new = VIEWS[name](plain, n)
        except (RuntimeError, IndexError, ZeroDivisionError):
            return
        self.pairs.append((new, VIEWS[name](sharded, n)))

    @rule(which=numbers, name=st.sampled_from(list(WRITES)), n=numbers, data=st.data())
    def write(self, which, name, n, data):
        plain, sharded = self.pairs[which % len(self.pairs)]
        if sharded._value.operand.overlaps:  # torch leaves the result of such a write undefined
            return
        value = (torch.arange(float(plain.numel())) % 5).view(plain.shape)
        try:
            WRITES[name](plain, value, n)
        except (RuntimeError, IndexError):
            return
        layout = data.draw(st.none() | layouts(self.mesh, value.shape))
        WRITES[name](sharded, placed(value, layout) if layout else value, n)

    @rule(which=numbers)
    def read(self, which):
        plain, sharded = self.pairs[which % len(self.pairs)]
        assert_equal(sharded.abs(), plain.abs())

    @invariant()
    def shapes_agree(self):
        assert all(plain.shape == sharded.shape for plain, sharded in self.pairs)

    def teardown(self):
        for plain, sharded in getattr(self, "pairs", []):
            assert_equal(sharded, plain)


def test_random_programs_of_views_and_writes(backend):
    examples = hypothesis.settings().max_examples * (3 if backend == "simulated" else 1) // 2
    run_state_machine_as_test(Program, settings=hypothesis.settings(max_examples=examples, stateful_step_count=25))


@pytest.mark.parametrize("entry", ["x", hp.Interleaved("x", groups=3)])
@pytest.mark.parametrize("key", [3, (3, 1), slice(2, 9), (slice(1, None, 5), slice(1, 3)), [0, 7], (..., 2)])
def test_owners_write_and_nothing_is_sent(entry, key):
    plain = torch.randn(12, 4)
    x = put(plain, entry)
    for value in (1.5, torch.randn(plain[key].shape)):
        plain[key] = value
        _, log = traffic(x.__setitem__, key, value)
        assert not log.collectives and hp.layout_of(x).spec == P(entry)
        assert_equal(x, plain)


def test_an_element_of_a_split_dim_is_fetched_when_read_and_again_after_a_write(backend):
    x = put(torch.arange(8.0), "x")
    with hp.record() as log:
        third = x[3]
        x[3] += 1
        assert not log.collectives
        assert (third.item(), third.item(), len(log.collectives)) == (4, 4, 1)
        x.mul_(2)
        assert (third.item(), len(log.collectives)) == (8, 2)


def test_a_plain_tensor_takes_a_sharded_value():
    plain, x = torch.zeros(2, 8), put(torch.arange(8.0), "x")
    plain[1] = x
    plain += x
    assert type(plain) is torch.Tensor and plain.tolist() == [list(range(8)), list(range(0, 16, 2))]


def test_assigning_data_replaces_the_shards():
    p = torch.nn.Parameter(put(torch.zeros(8), "x"))
    p.data = put(torch.ones(8), "x")
    assert p.sum().item() == 8
    p.data = torch.full((8,), 2.0)
    assert p.sum().item() == 16 and hp.layout_of(p).spec == P("x")


@pytest.mark.parametrize("stage", [lambda f: f, hp.jit])
@pytest.mark.parametrize("given", [None, P(), P("x"), P(None, "x"), P(partial="x")])
def test_a_write_to_an_argument_reaches_the_caller(stage, given):
    plain = torch.arange(24.0).view(4, 6)
    x = hp.distribute(plain.clone(), line(), given)

    def fn(a, b):
        a[1:] += 1
        return b * 1, a.view(3, 8)

    for _ in range(2):
        want, got = fn(plain, plain[2]), stage(hp.shard(line(), (P("x"), P()), None)(fn))(x, x[2])
        assert_equal((*got, x), (*want, plain))
        want[1][0], got[1][0] = 7, 7
        assert_equal(x, plain)
