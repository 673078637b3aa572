import pytest
import torch

import hp
from benchmarks.harness import Memory
from hp import P
from tests.helpers import line, put
from tests.models.test_training import both, llama, mesh, tokens
from tests.transforms.test_shard import MEGATRON, STAGES, loss, weights


def facts(report):
    return [(c.kind, c.axes, c.nbytes, c.op) for c in report.collectives]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("specs", [(MEGATRON, P()), (P(), P("x")), (P("x"), P("x"))])
def test_its_collectives_are_those_that_a_run_records(backend, stage, specs):
    step = STAGES[stage](hp.shard(line(), specs, (specs[0], P()))(torch.func.grad_and_value(loss)))
    args = hp.distribute((weights(), torch.randn(6, 8)), line(), specs)
    with hp.record() as log:
        reports = hp.explain(step, *args), hp.explain(step, *hp.layout_of(args))
        assert not log.collectives
        step(*args)
    for report in reports:
        assert facts(report) == facts(log) and len([c for op in report.ops for c in op.collectives]) == len(
            log.collectives
        )


def test_a_training_step_is_explained_and_nothing_changes():
    model = llama()
    hp.distribute_module(model, mesh(), both(model))
    optimizer, ids = torch.optim.AdamW(model.parameters()), hp.distribute(tokens(), mesh(), P("dp"))
    before = hp.gather(dict(model.state_dict()))

    def step(ids):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()

    report = hp.explain(step, ids)
    assert not optimizer.state and all(p.grad is None for p in model.parameters())
    torch.testing.assert_close(hp.gather(dict(model.state_dict())), before, rtol=0, atol=0)
    with hp.record() as log:
        step(ids)
    large = lambda found: [
        fact for fact in facts(found) if fact[2] > 200
    ]  # transformers treats its mask differently when traced
    assert large(report) == large(log)
    assert any(op.backward and "modeling_llama.py" in op.where for op in report.ops)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("specs", [(P("x"), P("x")), (P(None, "x"), P()), (P(), P("x"))])
def test_peak_bytes_is_near_a_measured_run(gloo, stage, specs):
    def deep(weights, x):
        for w in weights:
            x = (x @ w).tanh()
        return x.square().mean()

    step = STAGES[stage](hp.shard(line(), specs, specs[0])(torch.func.grad(deep)))
    args = hp.distribute(([torch.randn(256, 256) for _ in range(8)], torch.randn(1024, 256)), line(), specs)
    step(*args)
    peaks = []
    for _ in range(3):  # on a busy machine, gloo's thread may let go of a finished collective's buffers late
        with Memory() as live:
            step(*args)
        peaks.append(live.peak)
    measured = min(peaks) + sum(hp.local_shards(x)[0].nbytes for x in hp.trees.tensors(args))
    told = hp.explain(step, *args).peak_bytes
    assert told == pytest.approx(measured, rel=0.15), (told, measured)


def test_a_simulated_mesh_reports_one_rank():
    x = put(torch.ones(10, 100), hp.Ragged("x", (1, 0, 7, 2)))
    assert hp.explain(lambda x: x.sin().cos(), x).peak_bytes == 3 * 7 * 400


def test_a_replicated_meta_weight_meets_a_replicated_activation():
    abstract = hp.Mesh((8,), ("x",), backend="abstract")
    layer = hp.distribute_module(torch.nn.LayerNorm(4, device="meta"), abstract, {})
    assert len(hp.explain(lambda x: layer.weight * x, hp.Layout(abstract, (2, 4), P())).ops) == 1


def test_checkpointing_lowers_the_peak_of_a_meta_model_on_an_abstract_mesh():
    abstract = hp.Mesh((64, 2), ("dp", "tp"), backend="abstract")
    with torch.device("meta"):
        model = llama(num_hidden_layers=4, use_cache=False)
    hp.distribute_module(model, abstract, both(model))
    ids = hp.Layout(abstract, (64, 16), P("dp"), torch.int64)
    step = lambda ids: model(input_ids=ids, attention_mask=ids > 0, labels=ids).loss.backward()
    peak = lambda: hp.explain(step, ids).peak_bytes
    before = peak()
    model.activation_checkpointing_enable()
    assert peak() < before
