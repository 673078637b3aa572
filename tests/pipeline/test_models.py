"""A pipeline gives the plain loop's losses, gradients and buffers."""

import pytest
import torch

import hp
from tests.helpers import assert_equal, mostly_long
from tests.hf import families
from tests.pipeline import staged as models
from tests.pipeline.staged import (
    SCHEDULES,
    assert_as_the_loop,
    assert_same_state,
    batch_for,
    four,
    rows,
    squares,
    stack,
    staged,
    with_fsdp,
)

MODELS = "Skips Tied Borrowing PartlyTrained Checkpointed Reentrant OutOfOrder InPlace with_batch_norm".split()


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("per_rank, count", [(1, 1), (1, 6), (2, 3), (2, 9)])
def test_schedules(backend, schedule, per_rank, count):
    plain = stack(8).double()
    assert_as_the_loop(staged(plain, four(), per_rank=per_rank), plain, rows([3] * count), schedule=schedule)


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize("name", MODELS)
def test_models(backend, name, schedule):
    plain = getattr(models, name)().double()
    assert_as_the_loop(staged(plain, four()), plain, rows(), schedule=schedule)


@pytest.mark.parametrize("name", mostly_long(MODELS, "Tied", "Borrowing", "Checkpointed", "with_batch_norm"))
def test_models_with_fsdp_and_two_stages_a_rank(backend, name):
    model, place = with_fsdp(plain := getattr(models, name)().double(), per_rank=2)
    assert_as_the_loop(model, plain, rows(), place=place)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_staged_model_runs_outside_a_pipeline(backend, name, jit):
    plain, (x,) = getattr(models, name)().double(), rows([5])
    model = staged(plain, four())
    step = lambda model, x: (loss := squares(model, x)).backward() or loss.detach()
    assert_equal((hp.jit(step) if jit else step)(model, x), step(plain, x))
    assert_same_state(model, plain)


@pytest.mark.parametrize("first", ["pp", "other"])
@pytest.mark.parametrize("kind", ["data", "tensor"])
def test_other_axes(backend, kind, first):
    plain, mesh = stack().double(), hp.Mesh((2, 2), sorted(["pp", "other"], key=first.__ne__))
    plan = {r"up\.": hp.P("other"), r"down\.weight": hp.P(None, "other")} if kind == "tensor" else {}
    place = lambda x: hp.distribute(x, mesh, hp.P("other")) if kind == "data" else x
    assert_as_the_loop(staged(plain, mesh, lambda _: plan), plain, rows([4, 4, 1]), place=place)


class ByHand(torch.nn.Module):
    """A block whose tensor parallelism is written with shard_map."""

    def __init__(self):
        super().__init__()
        self.up, self.down = (torch.nn.Parameter(torch.randn(6, 6) / 3) for _ in range(2))

    def forward(self, x):
        if not (layout := hp.layout_of(self.up)):
            return x + (x @ self.up.T).tanh() @ self.down
        mapped = hp.shard_map(layout.mesh, (hp.P(None, "tp"), hp.P("tp"), hp.P("tp")), hp.P(), axis_names=["tp"])
        body = lambda x, up, down: hp.psum((hp.all_gather(x, "tp", 1, tiled=True) @ up.T).tanh() @ down, "tp")
        return x + mapped(body)(x, self.up, self.down)


def test_a_shard_map_over_another_axis_stays_on_its_stage(backend):
    plain = torch.nn.Sequential(*(ByHand() for _ in range(4))).double()
    model = staged(plain, hp.Mesh((2, 2), ("pp", "tp")), lambda _: {"up|down": hp.P("tp")})
    with hp.record() as log:
        assert_as_the_loop(model, plain, rows([1, 1, 1]))
    assert max(c.nbytes for c in log.collectives if c.axes == ("pp",) and c.op != "hp.gather") == 6 * 8
    assert_equal(model(x := rows()[0]), plain(x))


TRAINED = [*families.DECODERS, *families.ENCODER_DECODERS, "BertForMaskedLM"]
TRAINED += ["ViTForImageClassification", "ResNetForImageClassification"]


@pytest.mark.parametrize(
    "family", mostly_long(TRAINED, "Qwen2ForCausalLM", "T5ForConditionalGeneration", *TRAINED[-2:])
)
def test_transformers_with_fsdp(backend, family):
    model, place = with_fsdp(plain := families.build(family))
    micros, loss = [batch_for(family) for _ in range(3)], lambda model, batch: model(**batch).loss / 3
    assert_as_the_loop(model, plain, micros, loss, place=place, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["Qwen2ForCausalLM", "MixtralForCausalLM"])
def test_transformers_with_tensor_and_expert_parallelism(backend, family):
    plain, mesh = families.build(family), hp.Mesh((2, 2), ("pp", "x"))
    plain.activation_checkpointing_enable(), plain.train()
    has_experts = family.startswith("Mixtral")
    model = staged(plain, mesh, lambda model: {r"experts\.": hp.P("x")} if has_experts else hp.tp_plan(model, "x"))
    place = lambda batch: hp.distribute(batch, mesh, hp.P("x") if has_experts else hp.P())
    loss = lambda model, batch: model(**batch, **{"output_router_logits": True} if has_experts else {}).loss
    micros = [batch_for(family) for _ in range(3)]
    assert_as_the_loop(model, plain, micros, loss, "zero_bubble", place, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("family", ["LlamaForCausalLM", "GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_generate(backend, family, jit):
    plain, prompts = families.build(family), families.prompts()
    model = staged(plain, hp.Mesh((2, 2), ("pp", "dp")))
    got = (hp.jit(model) if jit else model).generate(**prompts, max_new_tokens=4)
    assert_equal(got, plain.generate(**prompts, max_new_tokens=4))
