"""`shard_map` over some of the axes, against the same program on whole tensors."""

import pytest
import torch
import torch.nn.functional as F

import hp
from hp import P, ShardingError
from tests.helpers import assert_equal, kinds, square

CLOSE = dict(rtol=1e-4, atol=1e-4)
STAGES = {"eager": lambda fn: fn, "jit": hp.jit}


def over_x(in_specs, out_specs, mesh=None):
    return hp.shard_map(mesh or square(), in_specs, out_specs, axis_names={"x"})


def with_gradients(fn, *args):
    args = [x.detach().requires_grad_() for x in args]
    out = fn(*args)
    (out * torch.arange(out.numel()).view(out.shape).cos()).sum().backward()
    return out, [x.grad for x in args]


def check(fn, plain, args, specs, mesh=None):
    placed = hp.distribute(args, mesh or square(), specs)
    with hp.record() as log:
        got = with_gradients(fn, *placed)
    assert_equal(got, with_gradients(plain, *args), **CLOSE)
    return got[0], log


@pytest.mark.parametrize("stage", STAGES)
def test_a_dispatch_by_hand_around_experts_that_hp_splits(backend, stage):
    @over_x(P("x"), P("x"))
    def layer(tokens, up, down):  # the first half of each rank's tokens goes to the first expert
        assert tokens.shape == (4, 6) and up.shape == (1, 6, 10)
        hidden = F.gelu(hp.all_to_all(tokens, "x", 0, 0, tiled=True) @ up[0])
        assert hp.layout_of(hidden).spec == P(None, "y")
        return hp.all_to_all(hidden @ down[0], "x", 0, 0, tiled=True)

    plain = lambda tokens, up, down: (F.gelu(tokens.view(2, 2, 2, 6) @ up) @ down).view(8, 6)
    args = torch.randn(8, 6), torch.randn(2, 6, 10), torch.randn(2, 10, 6)
    out, log = check(STAGES[stage](layer), plain, args, (P("x"), P("x", None, "y"), P("x", "y")))
    moved = sorted((c.kind, c.axes) for c in log.collectives if c.nbytes > 8)
    assert moved == [("all_reduce", ("y",))] * 2 + [("all_to_all", ("x",))] * 4 and not log.fallbacks


def test_a_rank_holds_only_its_part_of_the_automatic_axes():
    def peak(count):
        mesh = hp.Mesh((2, count), ("x", "y"), backend="abstract")
        ring = over_x(P("x"), P("x"), mesh)(lambda v: hp.ppermute(v.sin(), "x", [(0, 1), (1, 0)]) + v)
        report = hp.explain(ring, hp.Layout(mesh, (64, 4096), P("x", "y")))
        assert [(c.kind, c.nbytes) for c in report.collectives] == [("permute", 32 * 4096 * 4 // count)]
        return report.peak_bytes

    assert peak(2) == 4 * peak(8)


def writes_through_views(v):
    v = v.clone()
    v[1].mul_(2)
    v[:, 1::2] += 1
    flat = v.view(-1)
    flat[2:9] = flat[2:9].clone().cos()
    v.t()[0] = 3
    return v * flat[:5]


BODIES = {
    "pointwise": lambda v: v.sin() * v + torch.arange(5),
    "reductions": lambda v: v - v.sum(0) * v.amax(1, keepdim=True) + v.mean() + v.var(),
    "norms": lambda v: F.layer_norm(v, (5,)).softmax(0) + v.logsumexp(1, keepdim=True),
    "products": lambda v: (v @ v.t()).tanh() @ v,
    "sorts": lambda v: v.sort(0).values.cumsum(1) + v.topk(2).values.sum(),
    "indices": lambda v: v[v[:, 0].argsort()] + v.gather(1, v.argmax(1, keepdim=True)) + v[2],
    "shapes": lambda v: torch.cat([v[1:], v[:1]]).flip(1).reshape(5, 3).t().roll(1, 1),
    "loss": lambda v: v * F.cross_entropy(v, torch.tensor([0, 4, 2])),
    "writes": writes_through_views,
    "no rule": lambda v: torch.renorm(v, 2, 0, 1.0) + torch.linalg.matrix_exp(v[:, :3]).sum() + v.trace(),
}


@pytest.mark.filterwarnings("ignore:hp has no rule")
@pytest.mark.parametrize("spec", [P("x", "y"), P(("x", "y")), P("y"), P("x", partial="y")], ids=str)
@pytest.mark.parametrize("body", BODIES)
def test_any_op_runs_on_each_ranks_own_value(body, spec):
    fn, v = BODIES[body], torch.randn(6, 5)
    stage = hp.jit if spec == P("x", "y") else lambda fn: fn
    check(stage(over_x(P("x"), P("x"))(fn)), lambda v: torch.cat([fn(part) for part in v.chunk(2)]), (v,), (spec,))


COLLECTIVES = {
    "psum": (lambda v: hp.psum(v, "x") * v, lambda a, b: [(a + b) * a, (a + b) * b]),
    "pmax": (lambda v: hp.pmax(v, "x") + v, lambda a, b: [a.maximum(b) + a, a.maximum(b) + b]),
    "gather": (lambda v: hp.all_gather(v, "x", 1, tiled=True), lambda a, b: [torch.cat([a, b], 1)] * 2),
    "stack": (lambda v: hp.all_gather(v, "x"), lambda a, b: [torch.stack([a, b])] * 2),
    "scatter": (lambda v: hp.psum_scatter(v, "x", 1, tiled=True), lambda a, b: (a + b).chunk(2, 1)),
    "trade": (
        lambda v: hp.all_to_all(v, "x", 1, 0, tiled=True),
        lambda a, b: torch.cat([a, b]).chunk(2, 1),
    ),
    "permute": (lambda v: hp.ppermute(v.t(), "x", [(0, 1)]), lambda a, b: [a.t() * 0, a.t()]),
    "index": (lambda v: v[hp.axis_index("x")] * hp.axis_size("x"), lambda a, b: [a[0] * 2, b[1] * 2]),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_on_values_that_are_split_over_other_axes(backend, name):
    body, plain = COLLECTIVES[name]
    for spec in (P("x", "y"), P(("x", "y"))):
        whole = lambda v: torch.cat(plain(*v.chunk(2)))
        check(over_x(P("x"), P("x"))(body), whole, (torch.randn(6, 6),), (spec,))


@pytest.mark.parametrize("stage", STAGES)
def test_it_nests(stage):
    mesh = hp.Mesh((2, 2, 2), ("x", "y", "z"))

    @over_x((P("x"), P()), P("x"), mesh)
    def outer(v, w):
        scale = v.sum() + hp.axis_index("x")

        @hp.shard_map(mesh, (P(None, "y"), P("y")), P(), axis_names="y")
        def inner(v, w):
            assert v.shape == (2, 3)
            return hp.psum((v @ w).sin() * scale, "y") + hp.psum(v.sum(), ("x", "y"))

        return inner(v, w).cos()

    def plain(v, w):
        terms = lambda rows: sum((a @ b).sin() for a, b in zip(rows.chunk(2, 1), w.chunk(2)))
        return torch.cat([(terms(rows) * (rows.sum() + k) + v.sum()).cos() for k, rows in enumerate(v.chunk(2))])

    out, _ = check(STAGES[stage](outer), plain, (torch.randn(4, 6), torch.randn(6, 5)), (P("x"), P(None, "z")), mesh)
    assert hp.layout_of(out).spec == P("x", "z")


def test_the_inner_one_takes_the_remaining_axes_by_default(backend):
    inner = hp.shard_map(square(), P("y"), P())(lambda v: hp.pmax(v, "y"))
    check(over_x(P("x"), P("x"))(inner), lambda v: v.view(2, 2, 3).amax(1).flatten(), (torch.randn(12),), (P("x"),))


def test_a_module_with_split_weights_and_a_write_to_an_argument():
    plain = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 4))
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 4))
    model.load_state_dict(plain.state_dict())
    hp.distribute_module(model, square(), {"0": P("y"), "2.weight": P(None, "y")})

    @over_x(P("x"), P())
    def loss(v, seen):
        seen.add_(v.detach())
        return hp.pmean(hp.reshard(model(v), P(None, "y")).square().mean(), "x")

    v, seen = torch.randn(6, 4), hp.distribute(torch.ones(6, 4), square(), P("x", "y"))
    with hp.record() as log:
        loss(v, seen).backward()
    plain(v).square().mean().backward()
    assert_equal([seen, *(p.grad for p in model.parameters())], [v + 1, *(p.grad for p in plain.parameters())])
    assert not [c for c in log.collectives if c.kind == "all_gather" and "addmm" in c.op]


def test_draws_are_those_of_the_same_body_with_nothing_else_split(backend):
    noisy = over_x(P("x"), P("x"))(lambda v: F.dropout(v) + torch.rand_like(v))

    def drawn(spec):
        torch.manual_seed(0)
        v = hp.distribute(torch.ones(4, 7), square(), spec)
        with hp.record() as log:
            out = noisy(v)
        assert not kinds(log)
        return hp.gather(out)

    assert_equal(got := drawn(P("x", "y")), drawn(P("x")))
    assert not torch.equal(*got.chunk(2))


def test_misuse_is_told():
    v = hp.distribute(torch.randn(4, 4), square(), P("x", "y"))
    for call, message in [
        (lambda: over_x(P("x", "y"), P("x"))(torch.sin)(v), "in_specs is .* manual over 'y'"),
        (lambda: over_x(P("x"), P("x"))(lambda v: hp.psum(v, "y"))(v), "manual over only 'x'"),
        (lambda: over_x(P("x"), P())(torch.sin)(v), "varies there"),
        (lambda: over_x(P("x"), P())(lambda v: v.view(-1).softmax(0))(v), "varies there"),
        (lambda: over_x(P("x"), P())(lambda v: hp.reshard(v, P()))(v), "varies there"),
        (lambda: over_x(P("x"), P())(lambda v: v.sum().item())(v), "varies along 'x'"),
        (lambda: over_x(P("x"), P())(lambda v: v.view(-1)[v.view(-1) > 0])(v), "varies along 'x'"),
        (lambda: over_x(P("x"), P("x"))(lambda v: hp.reshard(v, P("x")))(v), "over which shard_map is manual"),
        (lambda: over_x(P("x"), P("x"))(over_x(P("x"), P("x"))(torch.sin))(v), "manual already"),
        (lambda: hp.shard_map(square(), P(), P(), axis_names=["z"]), "some of the mesh's axes"),
    ]:
        with pytest.raises(ShardingError, match=message):
            call()
    assert over_x(P("x"), P())(lambda v: torch.tensor(hp.psum(v.sum(), "x").item()))(v).item() == pytest.approx(
        v.sum().item()
    )
