"""flex_attention and create_block_mask. Most tests compare with `dense`, since torch's own compiles at every call."""

import functools
import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as torchs
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import hp
from hp.ops import flex
from tests.helpers import assert_equal, kinds, put, square, traffic

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")
LENGTH = 14


def documents(length=LENGTH):
    return (torch.rand(2, length) < 0.2).cumsum(1)


def inputs(length=LENGTH):
    """Queries, keys and values with grouped heads, document ids, ALiBi's slopes, and a bias."""
    q, (k, v) = torch.randn(2, 4, length, 8), torch.randn(2, 2, 2, length, 8)
    return q, k, v, documents(length), torch.rand(4), torch.randn(4, length, length)


def split(tensors, b=None, h=None, m=None):
    specs = *[(b, h, m)] * 3, (b,), (h,), (h, m)
    return [put(x, *spec, mesh=square()) for x, spec in zip(tensors, specs)]


def packed(ids, size=4):
    length = ids.shape[1]
    mask_mod = lambda b, h, m, n: (m >= n) & (ids[b, m] == ids[b, n])
    return create_block_mask(mask_mod, 2, None, length, length, device="cpu", BLOCK_SIZE=size)


def attend(q, k, v, ids, slopes, bias, flex_attention=flex_attention):
    score_mod = lambda score, b, h, m, n: score + slopes[h] * (n - m) + bias[h, m, n] * b
    out, aux = flex_attention(q, k, v, score_mod, packed(ids), 0.3, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return out, aux.lse


def dense(q, k, v, ids, slopes=None, bias=None):
    ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None]
    scores = q @ k.repeat_interleave(2, 1).mT * 0.3
    if slopes is not None:
        scores = scores + slopes[:, None, None] * ahead + bias * torch.arange(2)[:, None, None, None]
    scores = scores.masked_fill((ahead > 0) | (ids[:, None, :, None] != ids[:, None, None, :]), -torch.inf)
    return scores.softmax(-1) @ v.repeat_interleave(2, 1), scores.logsumexp(-1)


def masked(q, k, v, mask):
    return flex_attention(q, k, v, block_mask=mask, scale=0.3, enable_gqa=True)


def gradients(fn, tensors):
    out, lse = fn(*tensors)
    return torch.autograd.grad([out, lse], [x for x in tensors if x.requires_grad], [out.detach(), lse.detach()])


def largest_allocation(fn, *args):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        fn(*args)
    return max(event.self_cpu_memory_usage for event in profile.function_events)


def test_plain_tensors_go_torchs_way(monkeypatch):
    monkeypatch.setattr(flex, "attention", None)
    monkeypatch.setattr(flex, "block_mask", None)
    tensors = inputs()
    torch.testing.assert_close(attend(*tensors), dense(*tensors))
    assert "score_mod" in inspect.signature(flex_attention).parameters


def test_split_by_batch_and_head_nothing_is_sent(backend):
    tensors = inputs()
    got, log = traffic(attend, *split(tensors, b="x", h="y"))
    assert_equal(got, dense(*tensors))
    assert not log.collectives and str(hp.layout_of(got[0])) == "f32[2@x, 4@y, 14, 8]"


def test_split_by_query_only_keys_and_values_are_gathered(backend):
    """Each half of the sequence is cut into 2, 2, 2 and 1 queries."""
    tensors, queries = inputs(), hp.Interleaved(("x", "y"), 2)
    got, log = traffic(attend, *(sharded := split(tensors, m=queries)))
    assert_equal(got, dense(*tensors))
    assert kinds(log) == ["all_gather"] * 2 and hp.layout_of(got[0]) == hp.layout_of(sharded[0])


def test_ranks_may_have_no_rows_or_part_of_a_group_of_heads():
    q, k, v, ids, *_ = inputs()
    for queries, keys in [(("x",), ("x",)), ((None, "x"), ())]:
        got, log = traffic(masked, put(q, *queries), put(k, *keys), put(v, *keys), packed(put(ids, *keys)))
        assert_equal(got, dense(q, k, v, ids)[0])
        assert not log.collectives


def test_a_learnt_bias_gets_its_gradient_under_jit(backend):
    tensors = inputs()
    tensors[5].requires_grad_()
    got, log = traffic(gradients, hp.jit(attend), split(tensors, h="x"))
    assert_equal(got, gradients(dense, tensors))
    assert not log.collectives and str(hp.layout_of(got[0])) == "f32[4@x, 14, 14]"


def test_queries_keys_and_values_get_gradients_where_torch_allows(monkeypatch):
    tensors = inputs(length=7)
    for x in tensors[:3]:
        x.requires_grad_()
    sharded = split(tensors, m="x")
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        attend(*sharded)
    monkeypatch.setattr(torchs, "_validate_device", lambda *args: None)  # as on a GPU
    got, log = traffic(gradients, attend, sharded)
    assert_equal(got, gradients(dense, tensors))
    assert kinds(log) == ["all_gather"] * 4 + ["reduce_scatter"] * 2
    assert list(map(hp.layout_of, got)) == list(map(hp.layout_of, sharded[:3]))
    # Both ranks have queries of the one head of keys.
    tensors = [tensors[0], tensors[1][:, :1], tensors[2][:, :1]]
    got = gradients(
        lambda *qkv: flex_attention(*qkv, enable_gqa=True, return_lse=True),
        [*split(tensors[:1], h="x"), *split(tensors[1:])],
    )
    scores = tensors[0] @ tensors[1].mT / 8**0.5
    assert_equal(got, gradients(lambda *_: (scores.softmax(-1) @ tensors[2], scores.logsumexp(-1)), tensors))


def test_a_mod_may_use_its_tensors_in_any_way():
    q, table, long = torch.randn(2, 2, 5, 8), torch.randn(2, 1, 5, 5), torch.randn(9)

    def score_mod(table, long, score, b, h, m, n):
        score = 5 * torch.tanh(score / 5) + table[b][0][m][n] + table[1 - b, 0, n, m] + long.exp()[m + 4] - long[h]
        return torch.where(m == n, -torch.inf, score.to(table.dtype).clamp(min=-1.5)) + b.new_ones(())

    b, h, m, n = torch.meshgrid(*map(torch.arange, (2, 2, 5, 5)), indexing="ij")
    scores = 5 * torch.tanh(q @ q.mT / 5) + table + table.flip(0).mT + long.exp()[m + 4] - long[h]
    want = torch.where(m == n, -torch.inf, scores.clamp(min=-1.5)).softmax(-1) @ q
    mod = functools.partial(score_mod, put(table, "x", mesh=square()), put(long, "y", mesh=square()))
    assert_equal(flex_attention(put(q, "x", None, "y", mesh=square()), q, q, mod, scale=1), want)
    with pytest.raises(hp.ShardingError, match="Use torch.where"):
        flex_attention(put(q, "x"), q, q, lambda score, b, h, m, n: score if m > n else -score)


def test_a_block_mask_is_torchs_and_is_split_as_its_documents(monkeypatch):
    monkeypatch.setattr(flex, "_STRIP", 1)
    ids = documents()
    got, log = traffic(packed, put(ids, "x", mesh=square()), (4, 2))
    want = packed(ids, (4, 2))
    assert_equal(got.as_tuple()[:10], want.as_tuple()[:10])
    assert not log.collectives and str(hp.layout_of(got.kv_indices)) == "i32[2@x, 1, 4, 7]"


def test_a_rank_allocates_only_its_own_scores_and_a_strip_of_the_mask(monkeypatch):
    q = put(torch.randn(1, 2, 256, 8), None, "x", "y", mesh=square())
    assert largest_allocation(flex_attention, q, q, q) == 128 * 256 * 4
    monkeypatch.setattr(flex, "_STRIP", 128 * 512)
    assert largest_allocation(packed, put(documents(512), "x", mesh=square()), 128) == 128 * 512


def test_jit_takes_each_new_block_mask_as_an_argument(backend):
    q, k, v, *_ = inputs()
    jitted, qkv, programs = hp.jit(masked), split((q, k, v), b="x"), []
    for ids in (documents(), documents()):
        mask = packed(put(ids, "x", mesh=square()))
        got, log = traffic(jitted, *qkv, mask)
        assert_equal(got, dense(q, k, v, ids)[0])
        assert not log.collectives
        programs.append(jitted.program(*qkv, mask))
    assert programs[0] is programs[1]


def test_jit_sees_changes_to_what_a_captured_mask_uses():
    q, k, v, ids, *_ = inputs()
    qkv, mine, coarseness = split((q, k, v), b="x"), put(ids, "x", mesh=square()), 1
    mask_mod = lambda b, h, m, n: (m >= n) & (mine[b, m] // coarseness == mine[b, n] // coarseness)
    mask = create_block_mask(mask_mod, 2, None, LENGTH, LENGTH, device="cpu")
    jitted = hp.jit(lambda q, k, v: masked(q, k, v, mask))
    jitted(*qkv)
    mine.copy_(ids := documents())
    assert_equal(jitted(*qkv), dense(q, k, v, ids)[0])
    coarseness = 2
    assert_equal(jitted(*qkv), dense(q, k, v, ids // 2)[0])


def test_a_mask_that_is_an_argument_sees_what_the_function_writes():
    q, reach = put(torch.randn(4, 1, 6, 8), "x"), torch.tensor(0)
    mask = create_block_mask(lambda b, h, m, n: m + 2 * reach >= n, None, None, 6, 6, device="cpu")

    def fn(q, mask):
        reach.fill_(1)
        return flex_attention(q, q, q, block_mask=mask)

    got = hp.jit(fn)(q, mask)
    assert_equal(
        got, torch.nn.functional.scaled_dot_product_attention(*[hp.gather(q)] * 3, torch.ones(6, 6).tril(2) > 0)
    )


def test_explain_and_infer_need_no_data():
    q = hp.Layout(square(), (2, 4, 1 << 16, 64), hp.P("x", None, "y"))
    ids = hp.Layout(square(), (2, 1 << 16), hp.P("x"), dtype=torch.int64)
    fn = lambda q, k, v, ids: masked(q, k, v, packed(ids, 128))
    assert hp.infer(fn, q, q, q, ids) == q
    assert [(c.kind, c.nbytes) for c in hp.explain(fn, q, q, q, ids).collectives] == [("all_gather", 1 << 25)] * 2


def test_a_compiled_call_gives_its_back_end_each_ranks_own_blocks():
    """The mask is made by hand, with no mask_mod, so only its blocks say what is seen."""
    seen = []

    def backend(graph, _):
        def run(*args):
            seen.append([x.sum().item() for x in args if getattr(x, "dtype", None) == torch.int32 and x.ndim == 3])
            return graph(*args)

        return run

    q, diagonal = torch.randn(1, 1, 32, 8), torch.arange(8, dtype=torch.int32)
    lists = torch.ones(1, 1, 8, dtype=torch.int32), diagonal[:, None].repeat(1, 1, 1, 8)
    mask, compiled = (
        BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=4),
        torch.compile(flex_attention, backend=backend, fullgraph=True),
    )
    same_block = torch.arange(32) // 4 == torch.arange(32)[:, None] // 4
    want = torch.nn.functional.scaled_dot_product_attention(q, q, q, same_block)
    # With runs of two queries, each of a rank's four blocks draws on two of the mask's.
    for queries, blocks in (("x", 4), (hp.Interleaved("x", 8), 8)):
        seen.clear()
        assert_equal(compiled(put(q, None, None, queries, mesh=square()), q, q, block_mask=mask), want)
        assert [max(counts) for counts in seen] == [blocks] * 2
    with torch._dynamo.config.patch(recompile_limit=1):  # then it is no longer compiled
        assert_equal(compiled(put(q.repeat(4, 1, 1, 1), "x"), *[q.repeat(4, 1, 1, 1)] * 2, block_mask=mask)[3:], want)


@pytest.mark.parametrize("jit", [False, True])
def test_a_model_of_transformers_attends_within_packed_documents(jit):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()
    ids, positions = torch.randint(20, (2, 7)), torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 0, 1]])
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # Inductor would take half a minute
        want = model(ids, position_ids=positions).logits
        model.set_attn_implementation("flex_attention")
        hp.distribute_module(model, square(), {})
        run = hp.jit(model) if jit else model
        ids, positions = (put(x, "x", mesh=square()) for x in (ids, positions))
        got, log = traffic(lambda: run(ids, position_ids=positions).logits)
    assert_equal(got, want)
    assert "all_gather" not in kinds(log)
