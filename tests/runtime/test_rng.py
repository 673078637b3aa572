"""Random numbers: plain torch's by default, and the same on any layout with rng="sharded"."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import hp
from hp.runtime.rng import counter
from hp.testing import assert_matches
from tests.helpers import assert_equal, kinds, put, traffic


def fills(x):
    new = lambda: torch.empty_like(x)
    return (
        *(new().uniform_(-1, 3), new().normal_(1, 2), new().log_normal_(), new().exponential_(2), new().cauchy_()),
        *(new().geometric_(0.3), new().random_(), new().random_(7), new().long().random_(-3, 9), new().bernoulli_(0.2)),
    )


def initialisers(x):
    init = torch.nn.init
    return [fn(torch.empty_like(x)) for fn in (init.trunc_normal_, init.kaiming_uniform_, init.xavier_normal_)]


def with_generator(x):
    generator = torch.Generator().manual_seed(5)
    drawn = torch.bernoulli(x, generator=generator), torch.randn_like(x, generator=generator)
    return *drawn, x.clone().uniform_(generator=generator), generator.get_state()


def through_views(x):
    x = x.detach()
    x[1].normal_(), x[:, 1:4].uniform_(), x.mT[2:].normal_(), x[2].bernoulli_(x[2].sigmoid()), x[3, 1, 2].uniform_()
    return x


CASES = {
    "dropout": lambda x: (F.dropout(x, 0.3), F.dropout(x * 1, 0.6, inplace=True), *torch.native_dropout(x, 0.4, True)),
    "other dropouts": lambda x: (F.dropout1d(x), F.alpha_dropout(x, 0.3, True), F.feature_alpha_dropout(x, 0.3, True)),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.3),
    "like": lambda x: (
        *(torch.rand_like(x), torch.randn_like(x, dtype=torch.cfloat), torch.rand_like(x, dtype=torch.bfloat16)),
        *(torch.randint_like(x, 9), torch.randint_like(x, -4, 4, dtype=torch.int8)),
        torch.randint_like(x, torch.tensor(5)),
    ),
    "fills": fills,
    "initialisers": initialisers,
    "bernoulli": lambda x: (x.bernoulli(), torch.bernoulli(x, 0.3), torch.empty_like(x).bernoulli_(x.detach()[0])),
    "normal": lambda x: (torch.normal(x, 2.0), torch.normal(1.0, x), torch.normal(x[0], x)),
    "multinomial": lambda x: (
        *(x.flatten(0, 1).multinomial(n, again) for n, again in [(1, False), (3, False), (7, True)]),
        x[0, 0].multinomial(2),
    ),
    "generator": with_generator,
    "strided": lambda x: (
        *(
            F.dropout(x.permute(2, 0, 1)),
            torch.randn_like(x[:, ::2].mT),
            x[:, :1].expand(4, 3, 4).permute(2, 1, 0).bernoulli(),
        ),
        *(torch.rand_like(x[:0]), F.rrelu(x)),
    ),
    "views": through_views,
}


@pytest.mark.parametrize("name", CASES)
def test_draws_and_the_generator_are_plain_torchs(backend, name):
    assert_matches(CASES[name], torch.rand(4, 6, 4), examples=12 if backend == "simulated" else 3, fallback=False)


@pytest.mark.filterwarnings("ignore::hp.errors.FallbackWarning")
def test_draws_that_depend_on_data_are_plain_torchs():
    draws = lambda x: (torch.poisson(x * 9), torch._standard_gamma(x), F.rrelu(x - 0.5, training=True))
    assert_matches(draws, torch.rand(5, 4), examples=10)


def mesh(shape=(4,), names="x"):
    return hp.Mesh(shape, tuple(names), rng="sharded")


@pytest.mark.parametrize("rng", ["torch", "sharded"])
def test_a_batch_stays_split_with_no_traffic(rng):
    on = hp.Mesh((4,), ("x",), rng=rng)
    x, pending = put(torch.rand(7, 5), "x", mesh=on), put(torch.rand(7, 5), partial="x", mesh=on)
    outs, log = traffic(lambda: (x.multinomial(2), F.dropout(x), torch.normal(x, x), torch.rand_like(pending)))
    assert ([hp.layout_of(y).spec for y in outs], kinds(log)) == ([hp.P("x")] * 3 + [hp.P()], [])


@pytest.mark.parametrize("name", CASES)
def test_sharded_draws_ignore_mesh_and_layout(backend, name):
    x = torch.rand(4, 6, 4)

    def drawn(on, *spec):
        torch.manual_seed(1)
        return hp.gather(traffic(CASES[name], put(x, *spec, mesh=on))[0]), torch.rand(())

    want = drawn(hp.Mesh((1,), ("x",), backend="simulated", rng="sharded"))
    assert_equal(drawn(mesh(), None, "x"), want)
    assert_equal(drawn(mesh((2, 2), "xy"), hp.Ragged("y", (0, 4)), hp.Interleaved("x", 2)), want)


def test_blocks_change_no_draw(monkeypatch):
    def drawn():
        torch.manual_seed(1)
        return hp.gather([CASES[name](x) for name in ("normal", "bernoulli", "dropout")])

    x = put(torch.rand(4, 6, 5), None, "x", mesh=mesh())
    want = drawn()
    monkeypatch.setattr(counter, "_BLOCK", 7)
    assert_equal(drawn(), want, atol=0, rtol=0)


N = 40_000
D = torch.distributions


@pytest.mark.parametrize(
    "fill, law",
    [
        (lambda x: x.uniform_(-1, 3), D.Uniform(-1.0, 3.0)),
        (lambda x: x.normal_(1, 2), D.Normal(1.0, 2.0)),
        (lambda x: torch.randn_like(x, dtype=torch.cfloat).imag, D.Normal(0.0, math.sqrt(0.5))),
        (lambda x: x.log_normal_(0.5, 1), D.LogNormal(0.5, 1.0)),
        (lambda x: x.exponential_(3), D.Exponential(3.0)),
        (lambda x: x.cauchy_(1, 2), D.Cauchy(1.0, 2.0)),
        (lambda x: x.long().random_().float(), D.Uniform(0.0, 2.0**63)),
        (lambda x: x.long().random_(-(2**63), None).float(), D.Uniform(-(2.0**63), 2.0**63)),
    ],
)
def test_sharded_draws_follow_their_distribution(fill, law):
    sample = hp.gather(fill(put(torch.zeros(N), "x", mesh=mesh()))).sort().values
    assert (law.cdf(sample) - torch.linspace(0, 1, N)).abs().max() < 1.95 / math.sqrt(N)  # Kolmogorov's test at 0.1%


@pytest.mark.parametrize(
    "fill, shares",
    [
        (lambda x: x[:, 0].bernoulli_(0.2), [0.8, 0.2]),
        (lambda x: torch.randint_like(x[:, 0], 1, 4), [0, 1 / 3, 1 / 3, 1 / 3]),
        (lambda x: x[:, 0].geometric_(0.5).clamp(max=3), [0, 0.5, 0.25, 0.25]),
        (lambda x: x.multinomial(2)[:, 0], [0.1, 0, 0.3, 0.6]),
        (lambda x: x.multinomial(2, True)[:, 1], [0.1, 0, 0.3, 0.6]),
    ],
)
def test_sharded_discrete_draws_have_the_right_shares(fill, shares):
    sample = hp.gather(fill(put(torch.tensor([1.0, 0, 3, 6]).repeat(N, 1), "x", mesh=mesh())))
    assert_equal(sample.long().bincount() / N, torch.tensor(shares), atol=4 * 0.5 / math.sqrt(N), rtol=0)


def test_sharded_draws_are_uncorrelated_across_calls_ranks_and_neighbours():
    x = put(torch.zeros(4, N), "x", mesh=mesh())
    rows = torch.cat([hp.gather(torch.rand_like(x)) for _ in range(3)])
    rows = torch.cat([rows, rows.roll(1, 1)])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 4.5 / math.sqrt(N)


@pytest.mark.parametrize("rng", ["torch", "sharded"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.uniform_(2, 1),
        lambda x: x.normal_(0, -1),
        lambda x: x.random_(5, 5),
        lambda x: (x + 2).bernoulli(),
        lambda x: torch.normal(0.0, x - 2),
        lambda x: (x - 2).multinomial(1),
        lambda x: x.multinomial(4),
        lambda x: x[:, :1].expand(8, 3).uniform_(),
    ],
)
def test_what_torch_refuses_is_refused(rng, call):
    plain = torch.rand(8, 3)
    for x in (plain.clone(), put(plain, "x", mesh=hp.Mesh((4,), ("x",), rng=rng))):
        with pytest.raises(RuntimeError):
            call(x)
        assert_equal(x, plain)


@pytest.mark.parametrize("rng", ["torch", "sharded"])
def test_checkpointing_replays_the_draws(backend, rng):
    x = put(torch.ones(7, 9, requires_grad=True), "x", mesh=hp.Mesh((4,), ("x",), rng=rng))
    for reentrant in (False, True):
        x.grad = None
        y = checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=reentrant)
        y.sum().backward()
        assert_equal(x.grad, hp.gather(y))


@pytest.mark.parametrize("rng", ["torch", "sharded"])
def test_jit_draws_what_eager_does_afresh_on_each_call(backend, rng):
    x = put(torch.rand(4, 6, 4), None, "x", mesh=hp.Mesh((4,), ("x",), rng=rng))
    eager = lambda x: [CASES[name](x) for name in ("dropout", "bernoulli", "normal", "multinomial", "strided")]

    def thrice(fn):
        torch.manual_seed(1)
        return hp.gather([fn(x) for _ in range(3)]), torch.rand(())

    assert_equal(thrice(hp.jit(eager)), thrice(eager))


def test_the_temporaries_of_a_sharded_draw_are_a_block_at_most():
    draw = lambda x: hp.local_shards(torch.randn_like(put(x, "x", mesh=mesh())))
    program = make_fx(draw, tracing_mode="fake")(torch.zeros(512, 2048))
    made = [node.meta.get("val") for node in program.graph.nodes]
    assert max(y.numel() for y in made if torch.is_tensor(y) and y.dtype.itemsize == 8) == counter._BLOCK
