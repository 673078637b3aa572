"""Mixtures of experts in transformers' models: the tokens travel, and the experts stay."""

import contextlib
import copy
from unittest import mock

import peft
import pytest
import torch
import transformers as hf

import hp
from hp import P
from hp.errors import EagerWarning
from hp.runtime.backends.distributed import Distributed
from tests.helpers import assert_equal, kinds
from tests.hf.families import EXPERTS, WORDS, build, tensor_parallel

MIXTRAL = "MixtralForCausalLM"
PLAN = {r"\.experts\.": P("ep")}
CLOSE = dict(rtol=3e-4, atol=3e-4)


def make(family, **options):
    if family == "OlmoeForCausalLM":
        return hf.OlmoeForCausalLM(hf.OlmoeConfig(**EXPERTS | dict(num_experts=6) | options))
    model = build(family, **options)
    for name, x in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(x)
    return model


def step(model, ids, run=None):
    out = (run or model)(input_ids=ids, labels=ids, use_cache=False, output_router_logits=True)
    out.loss.backward()
    return {"loss": out.loss, "aux": out.get("aux_loss"), "grads": {n: x.grad for n, x in model.named_parameters()}}


def checked(plain, mesh, plan, spec, rows=4, jit=False):
    """The log of a step that gave plain torch's loss and gradients."""
    model, ids = copy.deepcopy(plain), torch.randint(3, WORDS, (rows, 6))
    hp.distribute_module(model, mesh, plan(model) if callable(plan) else plan)
    with hp.record() as log:
        got = step(model, hp.distribute(ids, mesh, spec), hp.jit(model) if jit else model)
    assert_equal(got, step(plain, ids), **CLOSE)
    assert not log.fallbacks
    return log


def over(axis, log):
    return sum(c.nbytes for c in log.collectives if axis in c.axes)


@pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "family, width, options",
    [
        (MIXTRAL, "intermediate_size", {}),  # three experts on four ranks
        ("Qwen3MoeForCausalLM", "moe_intermediate_size", {"num_experts_per_tok": 4}),
        ("OlmoeForCausalLM", "intermediate_size", {}),
        ("DeepseekV3ForCausalLM", "moe_intermediate_size", {"first_k_dense_replace": 0, "n_shared_experts": 0}),
        ("GptOssForCausalLM", "intermediate_size", {"layer_types": ["full_attention"]}),
    ],
)
def test_traffic_does_not_grow_with_the_experts_width(family, width, options, jit):
    mesh, options = hp.Mesh((4,), ("ep",)), options | {"num_hidden_layers": 1}
    narrow = checked(make(family, **options, **{width: 16}), mesh, PLAN, P("ep"), jit=jit)
    with torch.device("meta"):
        wide = hp.distribute_module(make(family, **options, **{width: 4096}), mesh, PLAN)
    if not jit:
        report = hp.explain(lambda ids: step(wide, ids)["loss"], hp.Layout(mesh, (4, 6), P("ep"), torch.int64))
        assert over("ep", report) == over("ep", narrow)


@pytest.mark.parametrize("top", [2, 4])
@pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])
def test_tokens_are_sent_where_the_axis_is_longer_than_top_k_and_else_gathered(backend, top, jit):
    plain = make(MIXTRAL, num_hidden_layers=1, num_local_experts=9, num_experts_per_tok=top)
    log = checked(plain, hp.Mesh((4,), ("ep",)), PLAN, P("ep"), jit=jit)
    routing = {c.kind for c in log.collectives if "routing" in c.op}
    assert routing == ({"all_to_all"} if top == 2 else {"all_gather", "reduce_scatter"})


def test_only_the_tokens_that_a_rank_needs_reach_it(gloo):
    mesh, config = hp.Mesh((4,), ("ep",)), build(MIXTRAL, num_local_experts=4).config
    plain = hf.MixtralForCausalLM(config).model.layers[0].mlp.experts
    experts = hp.distribute_module(copy.deepcopy(plain), mesh, {"proj": P("ep")})
    # Every token chooses the first expert, twice, and one token the second. Two experts get nothing.
    x, choices, shares = torch.randn(40, 32), torch.zeros(40, 2, dtype=torch.long), torch.rand(40, 2)
    choices[33, 1] = 1
    placed = hp.distribute((x, choices, shares), mesh, P("ep"))
    with mock.patch.object(Distributed, "_swap", autospec=True, side_effect=Distributed._swap) as swap:
        out = experts(*placed)
    tokens = next(call.args[4] for call in swap.call_args_list if (32,) in [s[1:] for s in call.args[4].values()])
    assert sum(rows for rows, _ in tokens.values()) == [40, 1, 0, 0][mesh.local_coords[0]["ep"]]
    assert_equal(out, plain(x, choices, shares), **CLOSE)


@pytest.mark.parametrize("jit, rows", [(False, 8), (True, 3)], ids=["eager", "jit-uneven"])
@pytest.mark.parametrize("family, top", [(MIXTRAL, 1), ("GptOssForCausalLM", 2)])
def test_beside_fsdp_and_tensor_parallelism(family, top, jit, rows):
    def plan(model):
        both = {
            pattern: P("ep", *spec.dims[1:]) if "experts" in pattern else spec
            for pattern, spec in tensor_parallel(model).items()
        }
        return hp.fsdp(model, "dp", both | {"experts.down_proj": P("ep")} if family != MIXTRAL else both)

    options = dict(num_experts_per_tok=top, num_local_experts=4, num_hidden_layers=1, layer_types=["full_attention"])
    mesh, logs = hp.Mesh((2, 2, 2), ("dp", "ep", "tp")), []
    for width in (16, 64) if rows == 8 and not jit else (16,):
        logs.append(checked(make(family, **options, intermediate_size=width), mesh, plan, P(("dp", "ep")), rows, jit))
    assert over("ep", logs[0]) == over("ep", logs[-1])


@pytest.mark.parametrize("spec", [P(), P("dp"), P(None, "ep"), P("ep", "dp")])
@pytest.mark.parametrize("plan", [PLAN, {r"\.experts\.": P(("ep", "dp"))}, {}], ids=["ep", "both", "none"])
def test_any_layout_of_tokens_and_experts(spec, plan):
    checked(make(MIXTRAL, num_hidden_layers=1), hp.Mesh((2, 2), ("dp", "ep")), plan, spec, rows=2)


def test_fsdp_alone_gathers_the_experts_and_leaves_the_tokens():
    log = checked(make(MIXTRAL), hp.Mesh((2,), ("dp",)), lambda model: hp.fsdp(model, "dp"), P("dp"))
    assert not [c for c in log.collectives if "routing" in c.op]


def test_fsdp_over_the_experts_own_axis_gathers_none_of_them():
    mesh, plan = hp.Mesh((2,), ("ep",)), lambda model: hp.fsdp(model, "ep", PLAN)
    narrow, wide = (checked(make(MIXTRAL, intermediate_size=width), mesh, plan, P("ep")) for width in (16, 64))
    assert over("ep", narrow) == over("ep", wide)


def test_second_derivatives_forward_mode_and_strictness():
    mesh, plain = hp.Mesh((4,), ("ep",)), make(MIXTRAL).model.layers[0].mlp.double()
    plain.experts.config._experts_implementation = "batched_mm"
    params, x = {name: p.detach() for name, p in plain.named_parameters()}, torch.randn(4, 3, 32).double()

    def curvature(params, x):
        loss = lambda params, x: torch.func.functional_call(plain, params, x).sin().sum()
        slope = torch.func.grad(loss, (0, 1))
        size = lambda params, x: sum(g.square().sum() for g in slope(params, x)[0].values())
        return torch.func.jvp(slope, (params, x), (params, x))[1], torch.func.grad(size, (0, 1))(params, x)

    specs = {name: P("ep") if "experts" in name else P() for name in params}, P("ep")
    assert_equal(hp.shard(mesh, specs, None)(curvature)(params, x), curvature(params, x), rtol=1e-4, atol=1e-3)
    with pytest.raises(hp.ShardingError, match="strict=True forbids the all_to_all"):
        hp.shard(mesh, specs, None, strict=True)(lambda p, x: torch.func.functional_call(plain, p, x))(params, x)


def test_a_backward_through_a_backward():
    mesh, plain, x = hp.Mesh((2,), ("ep",)), make(MIXTRAL).model.layers[0].mlp.double(), torch.randn(4, 3, 32).double()
    plain.experts.config._experts_implementation = "batched_mm"
    block = hp.distribute_module(copy.deepcopy(plain), mesh, {r"experts\.": P("ep")})

    def curvature(block, x):
        (slope,) = torch.autograd.grad(block(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *block.parameters()])

    assert_equal(curvature(block, hp.distribute(x, mesh, P("ep"))), curvature(plain, x), rtol=1e-4, atol=1e-3)


def test_vmap_over_the_dim_that_the_experts_axis_splits():
    mesh, plain, x = hp.Mesh((2,), ("ep",)), make(MIXTRAL).model.layers[0].mlp, torch.randn(2, 2, 3, 32)
    plain.experts.config._experts_implementation = "batched_mm"
    block = hp.distribute_module(copy.deepcopy(plain), mesh, {r"experts\.": P("ep")})
    assert_equal(torch.vmap(block)(hp.distribute(x, mesh, P("ep"))), torch.vmap(plain)(x), **CLOSE)


def test_lora_on_the_experts_own_weights_runs_eagerly_under_jit():
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    plain = peft.get_peft_model(make(MIXTRAL, num_hidden_layers=1), config)
    with pytest.warns(EagerWarning):
        checked(plain, hp.Mesh((2,), ("ep",)), {r"experts\..*proj$": P("ep")}, P("ep"), jit=True)


def test_what_is_in_the_rows_that_are_not_in_use_goes_nowhere():
    """torch fills new memory with NaN when it is asked to be deterministic."""
    torch.use_deterministic_algorithms(True)
    try:
        for mode in (contextlib.nullcontext, torch.autograd.detect_anomaly):
            with mode():
                checked(make(MIXTRAL, num_hidden_layers=1), hp.Mesh((4,), ("ep",)), PLAN, P("ep"))
    finally:
        torch.use_deterministic_algorithms(False)


def test_explain_has_balanced_traffic_and_room_for_the_worst_case():
    mesh, tokens, width = hp.Mesh((8,), ("ep",), backend="abstract"), 4096, 4096
    with torch.device("meta"):
        block = hf.MixtralForCausalLM(hf.MixtralConfig(num_hidden_layers=1)).model.layers[0].mlp.bfloat16()
    hp.distribute_module(block, mesh, {r"experts\.": P("ep")})
    report = hp.explain(lambda x: block(x), hp.Layout(mesh, (8, tokens, width), P("ep"), torch.bfloat16))
    assert set(kinds(report)) == {"all_to_all"}
    assert over("ep", report) == pytest.approx(2 * (2 * tokens * 7 / 8) * width * 2, rel=0.01)  # there and back
    assert report.peak_bytes > 8 * tokens * 2 * 14336 * 2
