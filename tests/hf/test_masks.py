"""A rank builds only its own part of transformers' attention mask."""

import copy

import pytest
import torch
import transformers as hf

import hp
from hp import P
from tests.helpers import assert_equal
from tests.hf.families import WORDS, build, empty, mesh

LLAMA = "LlamaForCausalLM"
CASES = {
    "causal": (LLAMA, {}, lambda ids: {}),
    "padded": (LLAMA, {}, lambda ids: {"attention_mask": ids > 9}),
    "packed": (LLAMA, {}, lambda ids: {"position_ids": (ids > 9).cumsum(1) % 3}),
    "packed alike": (LLAMA, {}, lambda ids: {"position_ids": torch.arange(ids.shape[1], device=ids.device)[None] % 3}),
    "in steps": (
        LLAMA,
        {},
        lambda ids: {"position_ids": torch.arange(0, 2 * ids.shape[1], 2, device=ids.device)[None]},
    ),
    "eager": (LLAMA, {"attn_implementation": "eager"}, lambda ids: {}),
    "sliding": ("MistralForCausalLM", {}, lambda ids: {}),
    "encoder": ("BertForMaskedLM", {}, lambda ids: {"attention_mask": ids > 9, "token_type_ids": ids * 0}),
}


def loss_of(model, extras):
    return lambda ids: model(input_ids=ids, labels=ids, use_cache=False, **extras(ids)).loss


def peak(case, ranks, rows, length, spec):
    family, options, extras = CASES[case]
    line = hp.Mesh((ranks,), ("x",), backend="abstract")
    model = hp.distribute_module(
        empty(family, num_hidden_layers=1, max_position_embeddings=length, **options), line, {}
    )
    step = lambda ids: loss_of(model, extras)(ids).backward()
    return hp.explain(step, hp.Layout(line, (rows, length), spec, torch.int64)).peak_bytes


@pytest.mark.parametrize("case", CASES)
def test_a_ranks_memory_does_not_grow_with_other_ranks_rows(case):
    assert peak(case, 256, 256, 512, P("x")) <= 1.01 * peak(case, 2, 2, 512, P("x"))


def test_a_traced_model_with_no_padding_has_no_mask():
    assert peak("causal", 2, 2, 8192, P("x")) < 4.2 * peak("causal", 2, 2, 2048, P("x"))


def test_a_rank_has_the_mask_of_its_own_queries_only():
    assert peak("sliding", 8, 1, 8192, P(None, "x")) < 0.3 * peak("sliding", 2, 1, 8192, P(None, "x"))


@pytest.mark.parametrize("case", CASES)
def test_the_mask_is_plain_transformers(case):
    family, options, extras = CASES[case]
    model = hp.distribute_module(copy.deepcopy(plain := build(family, num_hidden_layers=1, **options)), mesh(), {})
    ids = torch.randint(3, WORDS, (3, 9))
    ids[:, 0], spec = 10, P("dp", "tp")
    with torch.no_grad():
        for stage in (lambda fn: fn, hp.jit):
            got = stage(loss_of(model, extras))(hp.distribute(ids, mesh(), spec))
            assert_equal(got, loss_of(plain, extras)(ids), rtol=1e-4, atol=1e-4)


def test_positions_that_were_written_to_may_be_packed():
    def extras(ids):
        positions = torch.arange(ids.shape[1])
        positions[4:] -= 4
        return {"position_ids": positions[None]}

    model = hp.distribute_module(copy.deepcopy(plain := build(LLAMA)), mesh(), {})
    ids = torch.randint(3, WORDS, (2, 9))
    assert_equal(hp.jit(loss_of(model, extras))(hp.distribute(ids, mesh(), P("dp"))), loss_of(plain, extras)(ids))


def test_a_model_may_prepare_its_masks_by_keyword():
    """As Gemma 3 does."""
    hp.distribute_module(torch.nn.Linear(1, 1), mesh(), {})
    given = dict(inputs_embeds=torch.ones(2, 5, 4), attention_mask=None, cache=None, position_ids=None, layer_idx=0)
    assert hf.masking_utils._preprocess_mask_arguments(config=build(LLAMA).config, **given)[-4:-2] == (5, 5)
