"""What a pipeline sends and holds, and what `explain` says of it."""

import collections
import gc
from unittest import mock

import pytest
import torch

import hp
from hp import P
from hp.transforms.pipeline.running import Running
from tests.helpers import traffic
from tests.hf import families
from tests.pipeline.staged import SCHEDULES, batch_for, four, rows, squares, stack, staged, with_fsdp


def sends(log):
    return collections.Counter(c.nbytes for c in log.collectives if c.kind == "permute")


@pytest.mark.parametrize("family", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_only_activations_their_gradients_and_one_sum_for_a_tied_weight_cross_stages(backend, family):
    model = staged(families.build(family, num_hidden_layers=4), four())
    _, log = traffic(hp.pipeline(lambda batch: model(**batch).loss), [batch_for(family) for _ in range(5)])
    tied = {model.lm_head.weight.nbytes: 2} if model.config.tie_word_embeddings else {}
    assert sends(log) == {3 * 5 * 32 * 4: 5 * 3 * 2} | tied
    assert [(c.kind, c.nbytes) for c in log.collectives if c.kind != "permute"] == [("broadcast", 5 * 4)]


def test_sequence_parallelism_sends_each_ranks_own_positions_once():
    model, mesh = families.build("Qwen2ForCausalLM", num_hidden_layers=3), hp.Mesh((3, 2), ("pp", "tp"))
    plan = hp.stages(model, mesh, "pp", hp.tp_plan(model, "tp"), starts=["model.layers.1", "model.layers.2"])
    hp.distribute_module(model, mesh, plan, outputs={r"(embed_tokens|o_proj|down_proj)$": P(None, "tp"), "norm$": P()})
    _, log = traffic(hp.pipeline(lambda ids: model(ids, labels=ids).loss), torch.ones(5, 1, 8, dtype=torch.long))
    assert sends(log) == {4 * 32 * 4: 5 * 2 * 2, hp.layout_of(model.lm_head.weight).shard_bytes: 2}


def test_weights_are_cast_once_a_step():
    def casts(count):
        model, mesh = stack(), four()
        hp.distribute_module(model, mesh, hp.stages(model, mesh, "pp"), param_dtype=torch.bfloat16)
        run, micros = hp.pipeline(lambda x: squares(model, x)), [x.bfloat16() for x in rows([2] * count)]
        run(micros)
        with torch.profiler.profile(record_shapes=True) as profile:
            run(micros)
        return sum(
            e.name == "aten::_to_copy" and e.input_shapes[0] == [12, 6] and e.input_dtypes[0] == "float"
            for e in profile.events()
        )

    assert casts(5) == casts(1) == 4


def test_outside_a_pipeline_weights_stay(backend):
    model = staged(families.build("GPT2LMHeadModel", num_hidden_layers=4), four())
    with torch.no_grad():
        _, log = traffic(model, families.prompts()["input_ids"])
    assert sends(log) == {3 * 5 * 32 * 4: 3} and len(log.collectives) == 3


def test_fsdp_gathers_and_reduces_once_a_step():
    model, place = with_fsdp(stack().double())
    run, half = hp.pipeline(lambda x: squares(model, x)), sum(x.nbytes for x in model.parameters()) // 2
    _, log = traffic(run, place(rows()))
    for kind in ("all_gather", "reduce_scatter"):
        assert sum(c.nbytes for c in log.collectives if c.kind == kind) == half


def bytes_of_all_tensors():
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_meta and x.layout == torch.strided)
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


def most_held(run, micros):
    """Between two tasks, beyond what was held before."""
    run(micros), gc.collect(), gc.freeze()
    held, original = [], Running._run
    try:
        with mock.patch.object(Running, "_run", lambda *args: original(*args) or held.append(bytes_of_all_tensors())):
            run(micros)
    finally:
        gc.unfreeze()
    return max(held)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_activations_grow_with_the_microbatches_only_under_gpipe(backend, schedule):
    model = staged(stack().double(), four())
    run = hp.pipeline(lambda x: squares(model, x), schedule=schedule)
    few, many = (rows([512] * count) for count in (10, 30))
    given = lambda micros: sum(x.nbytes for x in micros)
    for peak in (most_held, lambda run, micros: hp.explain(run, micros).peak_bytes - given(micros)):
        assert (peak(run, many) > 1.05 * peak(run, few)) == (schedule == "gpipe")


def test_a_rank_holds_only_its_stages_state(backend):
    model = staged(stack(8).double(), four())
    optimizer = torch.optim.Adam(model.parameters())
    hp.pipeline(lambda x: squares(model, x))(rows()), optimizer.step()
    held = [y for x in model.parameters() for y in (x, x.grad, optimizer.state[x]["exp_avg"])]
    for shards in zip(*map(hp.local_shards, held)):
        assert 4 * sum(shard.nbytes for shard in shards) == sum(x.nbytes for x in held)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_explain_lists_what_a_run_sends_and_changes_nothing(backend, schedule):
    model, place = with_fsdp(stack().double())
    run, micros = hp.pipeline(lambda x: squares(model, x), schedule=schedule), place(rows())
    report, told = hp.explain(run, micros), lambda found: [(c.kind, c.axes, c.nbytes) for c in found.collectives]
    assert all(x.grad is None for x in model.parameters())
    assert told(report) == told(traffic(run, micros)[1])


def test_explain_draws_the_schedule_and_gives_the_busiest_stages_memory():
    def explained(count, **options):
        with torch.device("meta"):
            model, mesh = stack(6, 512), hp.Mesh((2,), ("pp",), backend="abstract")
        hp.distribute_module(model, mesh, hp.stages(model, mesh, "pp", **options))
        return hp.explain(hp.pipeline(lambda x: squares(model, x)), [hp.Layout(mesh, (1, 512), P())] * count)

    report, block = explained(3), sum(x.nbytes for x in stack(1, 512).parameters())
    assert "pp=0 F0_F1_······B0____F2_B1____···B2____\npp=1 ···F0_B0____F1_B1____F2_B2____" in str(report)
    assert report._repr_html_().count(">B2</text>") == 2
    for found, blocks in ((report, 3), (explained(3, starts=["1"]), 5)):
        assert 2 * blocks * block < found.peak_bytes < (2 * blocks + 1) * block
    long = explained(300)
    assert len(str(long)) < 2 * len(str(report)) and len(long._repr_html_()) < 200_000
