"""Convolution and pooling: the law for drawn geometries, and exact traffic for each way to split."""

import random

import pytest
import torch
import torch.nn.functional as F

import hp
from hp.testing import assert_matches
from hp.testing.laws import assert_matches_on
from tests.helpers import kinds, line, put, traffic

CASES = {
    "1d": (lambda x, w, b: F.conv1d(x, w, b, 2, 3), (3, 4, 9), (5, 4, 3), (5,)),
    "2d": (lambda x, w, b: F.conv2d(x, w, b, (1, 2), (1, 0), (2, 1)), (2, 3, 6, 8), (4, 3, 3, 2), (4,)),
    "3d": (lambda x, w: F.conv3d(x, w, padding="same"), (2, 2, 4, 3, 4), (3, 2, 3, 1, 3)),
    "unbatched": (F.conv2d, (3, 6, 4), (2, 3, 2, 2)),
    "empty batch": (F.conv1d, (0, 3, 6), (2, 3, 2), (2,)),
    "grouped": (lambda x, w, b: F.conv1d(x, w, b, groups=2), (2, 8, 6), (6, 4, 2), (6,)),
    "depthwise": (lambda x, w, b: F.conv2d(x, w, b, 1, 1, groups=6), (2, 6, 4, 4), (12, 1, 3, 3), (12,)),
    "transposed": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, (1, 0)), (2, 3, 4, 5), (3, 4, 3, 2), (4,)),
    "transposed groups": (lambda x, w, b: F.conv_transpose1d(x, w, b, 3, groups=3), (2, 6, 4), (6, 2, 2), (6,)),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), (2, 3, 8, 6)),
    "max pool 3d": (lambda x: F.max_pool3d(x, 2, 1, 0, (1, 2, 1), return_indices=True), (2, 4, 6, 3)),
    "average pool": (lambda x: (F.avg_pool2d(x, 2), F.avg_pool3d(x, (2, 3, 3), 2, 1, True, False)), (2, 3, 8, 7)),
}


@pytest.mark.parametrize("name", CASES)
def test_sharded_equals_unsharded(name):
    fn, *shapes = CASES[name]
    assert_matches(fn, *map(torch.randn, shapes), examples=25, fallback=False)


@pytest.mark.parametrize("name", ["2d", "transposed", "max pool"])
def test_the_back_ends_agree(gloo, name):
    fn, *shapes = CASES[name]
    assert_matches(fn, *map(torch.randn, shapes), examples=8, fallback=False)


SLIDES = {
    "conv": lambda x, w, s, p, d, flag: F.conv1d(x, w, w[:, 0, 0], s, p, d),
    "transposed": lambda x, w, s, p, d, flag: F.conv_transpose1d(x, w, w[:, 0, 0], s, p, flag * (max(s, d) - 1), 1, d),
    "max": lambda x, w, s, p, d, flag: F.max_pool1d(x, w.shape[2], s, p // 2, d, flag, return_indices=True),
    "average": lambda x, w, s, p, d, flag: F.avg_pool1d(x, w.shape[2], s, p // 2, flag, d == 1),
}


@pytest.mark.parametrize("name", SLIDES)
def test_a_halo_fits_any_geometry(name):
    rng, tried = random.Random(0), 0
    while tried < 80:
        size, geometry = (
            rng.randint(1, 14),
            (rng.randint(1, 4), rng.randint(0, 4), rng.randint(1, 3), rng.random() < 0.5),
        )
        x, w = (
            torch.randn(shape, dtype=torch.float64, requires_grad=True)
            for shape in [(1, 2, size), (2, 2, rng.randint(1, 4))]
        )
        fn = lambda x, w, geometry=geometry: SLIDES[name](x, w, *geometry)
        try:
            out = fn(x, w)
        except RuntimeError:
            continue
        if (
            name == "max" and out[0].isinf().any()
        ):  # a dilated window of padding only: torch's own index is out of range
            continue
        cuts = sorted(rng.randint(0, size) for _ in range(3))
        sizes = [b - a for a, b in zip([0, *cuts], [*cuts, size])]
        specs = hp.P(None, None, rng.choice(["x", hp.Ragged("x", sizes)])), hp.P()
        layouts = [hp.Layout(line(), t.shape, spec, t.dtype) for t, spec in zip((x, w), specs)]
        assert_matches_on(fn, (x, w), layouts, fallback=False)
        tried += 1


def step(fn, *args):
    out = fn(*args)
    return out, *torch.autograd.grad(out, [x for x in args if x.requires_grad], torch.ones_like(out))


@pytest.mark.parametrize(
    "specs, groups, layout",
    [
        ((("x",), (), ()), 1, "f32[8@x, 8, 32]"),
        (((), ("x",), ("x",)), 1, "f32[8, 8@x, 32]"),
        (((None, "x"), (None, "x"), ()), 1, "f32[8, 8, 32]{sum@x}"),
        (((None, "x"), ("x",), ("x",)), 4, "f32[8, 8@x, 32]"),
    ],
)
def test_a_split_batch_or_channel_sends_nothing(specs, groups, layout):
    shapes = (8, 8, 32), (8, 8 // groups, 3), (8,)
    args = [put(torch.randn(shape, requires_grad=True), *spec) for shape, spec in zip(shapes, specs)]
    (out, *_), log = traffic(step, lambda x, w, b: F.conv1d(x, w, b, padding=1, groups=groups), *args)
    assert (repr(hp.layout_of(out)), kinds(log)) == (layout, [])


def test_the_batch_stays_put_when_only_the_weight_needs_a_gradient():
    x, w = put(torch.randn(8, 4, 32), "x"), put(torch.randn(8, 4, 3, requires_grad=True), "x")
    _, log = traffic(step, F.conv1d, x, w)
    assert kinds(log) == ["all_gather", "all_gather", "reduce_scatter"]
    assert all(c.nbytes < w.nbytes for c in log.collectives)


@pytest.mark.parametrize(
    "fn, rows",
    [
        (lambda x: F.conv2d(x, torch.ones(2, 2, 3, 3), padding=1), 2),
        (lambda x: F.conv2d(x, torch.ones(2, 2, 4, 4), stride=4), 0),
        (lambda x: F.conv_transpose2d(x, torch.ones(2, 2, 2, 2), stride=2), 0),
        (lambda x: F.max_pool2d(x, 2), 0),
        (lambda x: F.avg_pool2d(x, 3, 1, 1), 2),
    ],
)
def test_a_split_image_sends_only_a_halo(fn, rows):
    x = put(torch.randn(1, 2, 64, 8, requires_grad=True), None, None, "x")
    (out, grad), log = traffic(step, fn, x)
    assert hp.layout_of(out).spec == hp.layout_of(grad).spec == hp.P(None, None, "x")
    assert [c.nbytes for c in log.collectives] == [rows * 2 * 8 * 4] * (2 if rows else 0)
