"""Pads, rolls, flips and triangles: the law, and that at most a halo travels."""

import pytest
import torch
import torch.nn.functional as F

import hp
from hp.testing import assert_matches
from tests.helpers import assert_equal, put, traffic

CASES = {
    "pad": (lambda a: (F.pad(a, (1, 2)), F.pad(a, (0, 1, 3, 0), value=-100.0), F.pad(a, (0, 0))), (6, 4)),
    "crop": (lambda a: (F.pad(a, (-1, 2, 2, -5)), F.pad(a, (-4, 1), value=2.0), F.pad(a, (-2, -2))), (6, 4)),
    "pad nothing": (lambda a: F.pad(a, (1, 2, 0, 1), value=3.0), (2, 0)),
    "reflect": (lambda a: (F.pad(a, (3, 1), "reflect"), F.pad(a, (-1, 3, 2, -1), "reflect")), (2, 4, 6)),
    "replicate": (lambda a: (F.pad(a, (3, 0), "replicate"), F.pad(a, (-1, 3, 5, 1), "replicate")), (2, 4, 6)),
    "circular": (lambda a: F.pad(a, (2, 1), "circular"), (2, 2, 6)),
    "flip": (lambda a: (a.flip(0), a.flip(-1, 0), a.rot90(), a[0, 0].flip(0)), (6, 5)),
    "roll": (lambda a: (a.roll(1, 0), a.roll((-2, 9, 6), (0, 1, 0)), a.roll(7)), (6, 4)),
    "repeat": (lambda a: (a.repeat(2, 1, 3), a.repeat(2, 3, 1, 1), a.repeat(0, 1, 1)), (4, 1, 6)),
    "triangles": (lambda a: (a.tril(), a.triu(2), a.tril(-3), a.clone().triu_(-1)), (2, 6, 4)),
    "initialisers": (
        lambda a: (torch.nn.init.eye_(a.detach().clone()), torch.full((6, 4), 3, out=a.detach().clone())),
        (6, 4),
    ),
    "diagonals": (lambda a, b: (a.diag_embed(), a.diag_embed(1, 0, 2), torch.block_diag(a, b)), (3, 4), (2, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_sharded_equals_unsharded(name):
    fn, *shapes = CASES[name]
    assert_matches(fn, *map(torch.randn, shapes), examples=25, fallback=False)


@pytest.mark.parametrize("name", ["reflect", "flip", "roll"])
def test_the_back_ends_agree(gloo, name):
    fn, *shapes = CASES[name]
    assert_matches(fn, *map(torch.randn, shapes), examples=6, fallback=False)


@pytest.mark.parametrize(
    "fn, most",
    [
        (lambda x: F.pad(x, (2, 3), value=1.0), 0),
        (lambda x: F.pad(x, (-20, -1)), 0),
        (lambda x: F.pad(x, (2, 3), "reflect"), 0),
        (lambda x: x.tril(5), 0),
        (lambda x: x.repeat(2, 3), 0),
        (lambda x: F.pad(x, (2, 3), "replicate"), 0),
        (lambda x: F.pad(x, (0, 1))[:, 1:] * x, 1),
        (lambda x: x.roll(-2, 1), 2),
    ],
)
def test_at_most_a_halo_travels(fn, most):
    plain = torch.randn(3, 64, requires_grad=True)
    x = put(plain, None, "x")
    out, forward = traffic(fn, x)
    (grad,), backward = traffic(torch.autograd.grad, out, x, out.detach())
    assert_equal(out, want := fn(plain))
    assert_equal(grad, torch.autograd.grad(want, plain, want)[0])
    assert hp.layout_of(out).split_axes == hp.layout_of(grad).split_axes == ("x",)
    column = 3 * 4
    assert all(c.nbytes <= most * column for c in [*forward.collectives, *backward.collectives])
