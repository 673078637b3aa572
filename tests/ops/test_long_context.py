"""A sequence that is split over ranks: causal attention's memory, balance and traffic, and whole models around it."""

import collections
import copy
import math

import pytest
import torch
import torch.nn.functional as F

import hp
from hp import Interleaved, P
from hp.ops.schema import schema_of
from hp.testing.laws import assert_matches_on
from tests.helpers import assert_equal, kinds, line, put, square, traffic

SPLITS = {
    "contiguous": "x",
    "interleaved": Interleaved("x", groups=2),
    "uneven groups": Interleaved("x", groups=4),  # two indices on each rank but the last, which is empty
    "ragged": hp.Ragged("x", (1, 13, 0, 10)),
}


def causal(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=True, enable_gqa=True)


def operands(length=24, keys=24, heads=4, key_heads=2, **options):
    sizes = (heads, length), (key_heads, keys), (key_heads, keys)
    return [torch.randn(2, *size, 8, requires_grad=True, **options) for size in sizes]


def layouts(tensors, *specs):
    return [hp.Layout(line(), x.shape, spec, x.dtype) for x, spec in zip(tensors, specs, strict=True)]


def step(attend, *qkv):
    """The output, and the gradients of the three operands."""
    out = attend(*(x.requires_grad_() for x in qkv))
    return out.detach(), *torch.autograd.grad(out, qkv, out.detach())


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("keys", [1, 11, 30])
def test_queries_and_keys_may_differ_in_length(split, keys):
    inputs = operands(keys=keys)
    assert_matches_on(causal, inputs, layouts(inputs, P(None, None, SPLITS[split]), P(None, None, "x"), P()))


@pytest.mark.parametrize("split", ["interleaved", "ragged"])
def test_keys_and_values_are_gathered_and_their_gradients_scattered(backend, split):
    inputs = operands()
    sharded = [put(x, None, None, SPLITS[split]) for x in inputs]
    got, log = traffic(step, causal, *sharded)
    assert_equal(got, step(causal, *inputs))
    assert kinds(log) == ["all_gather"] * 4 + ["reduce_scatter"] * 2
    assert [hp.layout_of(x) for x in got[1:]] == [hp.layout_of(x) for x in sharded]


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize("rows", [1, 24])
def test_a_mask_may_hide_the_earlier_keys_or_a_runs_own_or_all(hidden, rows):
    mask = torch.randn(2, 1, rows, 24)
    mask[0, ..., :14] = mask[1, ..., 9:20] = hidden
    inputs, spec = [*operands(), mask], P(None, None, SPLITS["interleaved"])
    assert_matches_on(causal, inputs, layouts(inputs, spec, spec, spec, P()))


@pytest.mark.parametrize("split", SPLITS)
def test_a_nan_in_a_later_key_does_not_reach_a_row(split):
    q, k, v = (x.detach() for x in operands())
    k[:, :, 16] = math.nan
    want = causal(q, k, v)
    assert not want[:, :, :16].isnan().any()
    assert_equal(causal(*(put(x, None, None, SPLITS[split]) for x in (q, k, v))), want)


def test_a_key_that_scores_minus_infinity_gets_no_weight_at_the_start_of_a_run():
    q, k, v = (x.detach().abs() for x in operands())
    k[:, :, 6] = -math.inf
    assert_equal(causal(put(q, None, None, "x"), k, v), causal(q, k, v))


def test_half_precision_is_about_as_close_as_plain_torchs():
    inputs = operands(256, 256, dtype=torch.bfloat16)
    exact = step(causal, *(x.detach().double() for x in inputs))
    got = step(causal, *(put(x, None, None, Interleaved("x", groups=32)) for x in inputs))
    for ours, plain, want in zip(hp.gather(got), step(causal, *inputs), exact):
        assert (ours - want).norm() < 2 * (plain - want).norm()


@pytest.mark.parametrize(("split", "most"), [("cp", 0.9e9), (Interleaved("cp", groups=4), 1.5e9)], ids=str)
def test_memory_is_linear_in_the_sequence(split, most):
    def peak(length):
        x = hp.Layout(hp.Mesh((8,), ("cp",)), (1, 8, length, 64), P(None, None, split), torch.bfloat16)
        return hp.explain(lambda *qkv: step(causal, *qkv), x, x, x).peak_bytes

    assert peak(1 << 17) < min(most, 2.01 * peak(1 << 16))


@pytest.mark.parametrize("groups", [2, 4])
def test_an_interleaved_sequence_balances_the_work(backend, groups):
    """A kernel's work is the number of scores that its own causal flag leaves it."""
    x = put(torch.zeros(1, 1, 64, 8), None, None, Interleaved("x", groups=groups))
    work = collections.Counter()
    for kernel in hp.jit(causal).program(x, x, x).forward.program.kernels:
        if kernel.target is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            given = schema_of(kernel.target).bind(kernel.args, kernel.kwargs)
            scores = torch.ones(given["query"].shape[2], given["key"].shape[2])
            seen = scores.tril() if given["is_causal"] else scores
            work[given["query"].storage] += seen.sum().item()  # each rank's queries are one shard
    mean = 64 * 65 / 2 / 4
    assert len(work) == (4 if backend == "simulated" else 1)
    assert all(abs(mine / mean - 1) < 1 / groups for mine in work.values())


@pytest.mark.parametrize("split", ["contiguous", "interleaved"])
@pytest.mark.parametrize(("heads", "key_heads"), [(8, 4), (8, 2), (6, 3), (4, 1)])
def test_resharding_to_heads_takes_only_all_to_alls(backend, split, heads, key_heads):
    """Ulysses. With fewer key heads than ranks, a rank still gets only those that its query heads use."""
    by_position = P(None, None, SPLITS[split])

    def attend(*qkv):
        return hp.reshard(causal(*(hp.reshard(x, P(None, "x")) for x in qkv)), by_position)

    inputs = operands(22, 22, heads, key_heads)
    got, log = traffic(step, attend, *(put(x, *by_position) for x in inputs))
    assert_equal(got, step(causal, *inputs))
    assert set(kinds(log)) == {"all_to_all"}


def test_joining_an_empty_tensor_moves_nothing():
    x = put(torch.randn(2, 24), None, SPLITS["interleaved"])
    joined, log = traffic(torch.cat, [torch.zeros(2, 0), x], 1)
    assert (kinds(log), hp.layout_of(joined)) == ([], hp.layout_of(x))


def model_of(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 48, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    if name == "llama":
        config = transformers.LlamaConfig(**sizes, intermediate_size=16, num_key_value_heads=2)
    else:
        config = transformers.GPT2Config(**sizes, max_position_embeddings=64, bos_token_id=0, eos_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def shifted_inside(model, ids):
    return model(input_ids=ids, labels=ids).loss


def shifted_by_slices(model, ids):
    return F.cross_entropy(model(input_ids=ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def besides_attention(collectives):
    """What crosses the sequence's axis, besides attention's keys and values, and parameters' gradients."""
    crossing = [c for c in collectives if "x" in c.axes and "scaled_dot_product" not in c.op]
    return [c for c in crossing if c.kind != "all_reduce" or c.op.startswith("aten") and c.nbytes > 64]


def check_model(name, loss_of, other_axis, stage):
    plain, ids, mesh = model_of(name), torch.randint(48, (3, 45)), square()
    model = copy.deepcopy(plain)
    hp.distribute_module(model, mesh, hp.tp_plan(model, "y") if other_axis == "tensor" else {})
    sharded = put(ids, "y" if other_axis == "data" else None, Interleaved("x", groups=3), mesh=mesh)
    forward = lambda ids: loss_of(model, ids)
    with hp.record() as log:
        (loss := (hp.jit(forward) if stage == "jit" else forward)(sharded)).backward()
    (want := loss_of(plain, ids)).backward()
    assert_equal([loss.detach(), *(p.grad for p in model.parameters())], [want, *(p.grad for p in plain.parameters())])
    moved = besides_attention(log.collectives)
    assert not log.fallbacks and {c.kind for c in moved} == {"all_to_all"}
    # Only labels travel, but for slices: one position off the end is no longer interleaved, so the logits are cut anew.
    assert sum(c.nbytes > ids.nbytes for c in moved) == (2 if loss_of is shifted_by_slices else 0), moved


@pytest.mark.parametrize(
    ("name", "loss_of", "other_axis", "stage"),
    [
        ("llama", shifted_inside, "tensor", "eager"),
        ("llama", shifted_by_slices, "data", "jit"),
        ("gpt2", shifted_inside, "data", "eager"),
    ],
)
def test_an_unmodified_model_gathers_no_activation(name, loss_of, other_axis, stage):
    check_model(name, loss_of, other_axis, stage)


def test_a_model_gathers_no_activation_on_real_ranks(gloo):
    check_model("llama", shifted_by_slices, "data", "jit")
