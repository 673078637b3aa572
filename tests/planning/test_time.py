"""FLOPs and predicted times. Nothing here is timed."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import hp
from hp import Interleaved, P, ShardingError
from tests.hf import families
from tests.planning.programs import H100, training, transformer


def mesh_of(*shape, backend="abstract"):
    return hp.Mesh(shape, tuple("xyz"[: len(shape)]), backend=backend)


def layout(mesh, shape, *dims, **spec):
    return hp.Layout(mesh, shape, P(*dims, **spec), torch.bfloat16)


@pytest.mark.parametrize("kind", ["abstract", "simulated"])
def test_flops_are_the_busiest_ranks(kind):
    mesh = mesh_of(4, backend=kind)
    assert hp.explain(torch.mm, layout(mesh, (7, 8), "x"), layout(mesh, (8, 16))).flops == 2 * 2 * 8 * 16
    assert hp.explain(torch.mm, layout(mesh, (7, 8)), layout(mesh, (8, 16))).flops == 2 * 7 * 8 * 16
    ragged = layout(mesh, (7, 8), hp.Ragged("x", sizes=(1, 0, 5, 1)))
    assert hp.explain(torch.mm, ragged, layout(mesh, (8, 16))).flops == 2 * 5 * 8 * 16


@pytest.mark.parametrize("jit", [False, True])
def test_flops_are_torchs_own_count(jit):
    model, x = families.build("ResNetForImageClassification"), torch.randn(4, 3, 8, 8)
    step = lambda x: model(x).logits.square().sum().backward()
    with FlopCounterMode(display=False) as counter:
        step(x)
    hp.distribute_module(model, mesh := hp.Mesh((2,), ("x",)), {})
    assert (
        2 * hp.explain(hp.jit(step) if jit else step, hp.distribute(x, mesh, P("x"))).flops == counter.get_total_flops()
    )


@pytest.mark.parametrize("kind", ["abstract", "simulated"])
@pytest.mark.parametrize("entry, share", [("x", 7 / 16), (Interleaved("x", 4), 19 / 64)])
def test_causal_attention_counts_the_rank_with_the_latest_queries(kind, entry, share):
    x = layout(mesh_of(4, backend=kind), (1, 1, 64, 8), None, None, entry)
    report = hp.explain(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), x)
    assert report.flops == pytest.approx(share * 2 * 64 * 64 * 8, rel=0.04)  # tiles overlap a little
    both = hp.explain(torch.func.grad(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True).sum()), x)
    assert both.flops == pytest.approx(3.5 * share * 2 * 64 * 64 * 8, rel=0.04)


def test_experts_count_balanced_routing_and_not_their_buffers():
    def flops(ranks):
        block = families.empty("MixtralForCausalLM", num_local_experts=8).model.layers[0].mlp
        hp.distribute_module(block, mesh := mesh_of(ranks), {r"experts\.": P("x")})
        return hp.explain(block, hp.Layout(mesh, (8, 16, 32), P("x"))).flops

    assert flops(1) == 2 * flops(2) == 8 * flops(8) == 2 * 128 * 32 * (2 * 3 * 48 + 8)


def test_a_kernel_takes_about_its_roofline():
    x = layout(mesh_of(1), (16384, 16384))
    product, total = (hp.explain(op, x, x).timing(H100) for op in (torch.mm, torch.add))
    assert 0.6 < product.utilisation == 2 * 16384**3 / H100.flops / product.seconds < 0.75
    assert 0.75 < 3 * x.shard_bytes / H100.memory_bandwidth / total.seconds < 1


def test_a_collective_is_slower_across_hosts():
    def rate(axis):
        report = hp.explain(hp.gather, layout(mesh_of(8, 8), (1 << 30,), axis))
        return report.collectives[0].nbytes / report.timing(H100).traffic

    assert 0.7 < rate("x") / H100.network_bandwidth < 1 and 0.7 < rate("y") / H100.link_bandwidth < 1


@pytest.mark.parametrize("transform", [lambda step: step, hp.jit])
def test_fsdps_traffic_is_hidden_only_behind_enough_work(transform):
    def exposed(rows):
        model, mesh = transformer(8, 4096, 32), mesh_of(8)
        hp.distribute_module(model, mesh, hp.fsdp(model, "x"))
        report = hp.explain(transform(training(model)), layout(mesh, (8, rows, 4096), "x"))
        return report.timing(H100).traffic * H100.link_bandwidth / sum(c.nbytes for c in report.collectives)

    assert 2 * exposed(8192) < exposed(8)


def test_compiling_fuses_pointwise_ops():
    x, chain = layout(mesh_of(1), (1 << 28,)), lambda x: x.sin().cos().exp().tanh()
    replayed, compiled = (hp.explain(hp.jit(chain, compile=compile), x).seconds(H100) for compile in (False, True))
    assert replayed / compiled == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize(
    "schedule, count, bubble", [("1f1b", 4, 3 / 7), ("gpipe", 16, 3 / 19), ("zero_bubble", 16, 0.08)]
)
def test_a_pipelines_bubble(schedule, count, bubble):
    model, mesh = transformer(4, 8192, 64), mesh_of(4)
    hp.distribute_module(model, mesh, hp.stages(model, mesh, "x"))
    report = hp.explain(
        hp.pipeline(lambda x: model(x).sum(), schedule=schedule), [layout(mesh, (1, 4096, 8192))] * count
    )
    timing = report.timing(H100)
    assert timing.bubble / timing.seconds == pytest.approx(bubble, abs=0.03)
    assert report.flops == pytest.approx(count * 4096 * 6 * 12 * 8192**2, rel=0.06)


def test_a_timing_is_told_by_line():
    def step(x, w):
        y = x @ w
        return y.relu()

    mesh = mesh_of(8)
    report = hp.explain(step, layout(mesh, (8192, 8192), None, "x"), layout(mesh, (8192, 8192), "x"))
    timing = pickle.loads(pickle.dumps(report)).timing(H100)
    product, activation = timing.lines.values()
    assert product.traffic == 0 < activation.compute < product.compute < activation.traffic
    assert report.seconds(H100) == pytest.approx(sum(product) + sum(activation))
    assert all("y = x @ w" in shown and "exposed traffic" in shown for shown in (str(timing), timing._repr_html_()))


@pytest.mark.parametrize(
    "name, value",
    [
        ("flops", 0),
        ("memory", "80GB"),
        ("link_bandwidth", -1),
        ("network_bandwidth", float("nan")),
        ("ranks_per_host", 2.5),
        ("flop", 1),
    ],
)
def test_impossible_figures_are_refused_by_name(name, value):
    with pytest.raises(ShardingError, match=name):
        hp.Hardware.named("a100", **{name: value})


def test_hardware_is_a_frozen_value():
    with pytest.raises(ShardingError, match="no figures for 'tpu'"):
        hp.Hardware.named("tpu")
    with pytest.raises(AttributeError):
        H100.flops = 1
    assert len({H100, pickle.loads(pickle.dumps(H100)), hp.Hardware.named("H100"), hp.Hardware.named("h200")}) == 2
