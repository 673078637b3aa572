"""`generate` on a sharded model, eager and jitted, against the plain model's."""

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
from hp.transforms.jit import jitted
from hp.transforms.jit.replayable_call import ReplayableCall
from tests.helpers import assert_equal, eagerly, kinds
from tests.hf.families import DECODERS, ENCODER_DECODERS, WORDS, build, mesh, prompts, tensor_parallel

LLAMA, MISTRAL, GEMMA = "LlamaForCausalLM", "MistralForCausalLM", "Gemma2ForCausalLM"
NEW = 6
LENGTH = dict(min_new_tokens=NEW, max_new_tokens=NEW)
DETAILS = dict(return_dict_in_generate=True, output_logits=True)
CLOSE = dict(rtol=2e-4, atol=2e-4)


def pair(family, **options):
    model = copy.deepcopy(plain := build(family, **options))
    return hp.distribute_module(model, mesh(), tensor_parallel(model)), plain


@contextlib.contextmanager
def counting():
    """Mocks that count the traces and the replays."""
    with (
        mock.patch.object(jitted, "prepare", side_effect=jitted.prepare) as traces,
        mock.patch.object(ReplayableCall, "run", autospec=True, side_effect=ReplayableCall.run) as replays,
    ):
        yield traces, replays


def generated(model, *args, **options):
    torch.manual_seed(1)
    out = model.generate(*args, **LENGTH | DETAILS | options)
    return {"sequences": out.sequences, "logits": out.logits, "next draw": torch.rand(1)}, out.cache


def held(cache):
    return [[x for x in layer if x is not None] for layer in cache]


@pytest.mark.parametrize("family", DECODERS | ENCODER_DECODERS)
def test_a_family_replays_one_program_for_each_token(family):
    (model, plain), batch = pair(family), prompts()
    with counting() as (traces, replays):
        got, cache = generated(hp.jit(model), **hp.distribute(batch, mesh(), P("dp")))
    want, plain_cache = generated(plain, **batch)
    assert_equal(got, want, **CLOSE)
    assert_equal(held(cache), held(plain_cache), **CLOSE)
    assert replays.call_count == NEW - 1
    assert traces.call_count == (2 if "sliding_window" in DECODERS.get(family, ()) else 1)  # filling, and full


def test_sampling_replays_and_later_prompts_need_no_new_trace(backend):
    model, plain = pair(GEMMA)
    run, options = hp.jit(model), dict(do_sample=True, top_p=0.9, repetition_penalty=1.2, num_return_sequences=2)
    with counting() as (traces, replays):
        for length in (2, 9, 6):  # the window has 6
            ids = torch.randint(3, WORDS, (1, length))
            assert_equal(generated(run, ids, **options)[0], generated(plain, ids, **options)[0], **CLOSE)
    assert (traces.call_count, replays.call_count) == (2, 3 * (NEW - 1))


@pytest.mark.parametrize("stage", [lambda model: model, hp.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("family, options", [(LLAMA, {}), (MISTRAL, {}), (LLAMA, {"prefill_chunk_size": 3})])
def test_a_static_cache_is_split_as_the_keys_are(family, options, stage):
    (model, plain), batch = pair(family), prompts()
    options = options | {"cache_implementation": "static"}
    with hp.record() as log:
        got, cache = generated(stage(model), **hp.distribute(batch, mesh(), P("dp")), **options)
    assert_equal(got, generated(plain, **batch, **options)[0], **CLOSE)
    assert {hp.layout_of(x).spec for layer in cache.layers for x in (layer.keys, layer.values)} == {P("dp", "tp")}
    assert not [c for c in log.collectives if "cache_utils" in c.where or "sdpa" in c.where]


def test_a_token_takes_only_megatrons_all_reduces():
    model, ids = pair(LLAMA)[0], torch.randint(3, WORDS, (1, 4))
    run, cache = hp.jit(model), hf.StaticCache(model.config, 8)
    with torch.no_grad():
        run(ids, cache=cache)
        with hp.record() as log:
            run(ids[:, :1], cache=cache)
    assert kinds(log) == ["all_reduce"] * 5  # the embedding, and two a layer


@pytest.mark.parametrize("family", [LLAMA, GEMMA])
def test_a_jitted_forward_replays_under_generate(family):
    (model, plain), batch = pair(family), prompts()
    model.forward, want = hp.jit(model.forward), generated(plain, **batch)[0]
    with counting() as (traces, replays):
        for _ in range(2):
            assert_equal(generated(model, **batch, cache_implementation="static")[0], want, **CLOSE)
    assert (traces.call_count, replays.call_count) == (1 + (family == GEMMA), 2 * (NEW - 1))
    with eagerly("DynamicCache"):
        assert_equal(generated(model, **batch)[0], want, **CLOSE)


def test_a_loop_of_ones_own_replays_past_the_end_of_a_window():
    (model, plain), ids = pair(MISTRAL), torch.randint(3, WORDS, (2, 14))
    run, cache = hp.jit(model), hf.StaticCache(model.config, 16)
    with torch.no_grad(), counting() as (traces, _):
        outs = [run(part, cache=cache) for part in ids[:, :11].split([3] + [1] * 8, 1)]
        assert traces.call_count == 2
        with eagerly("several tokens"):
            outs.append(run(ids[:, 11:], cache=cache))
        assert_equal(torch.cat([out.logits for out in outs], 1), plain(ids).logits, **CLOSE)
    assert all(out.cache is cache for out in outs) and cache.get_seq_length() == 14


def test_a_conversation_goes_on_from_the_cache_that_was_returned():
    def second_turn(model):
        first, cache = generated(model, torch.tensor([[3, 4, 5]]))
        return generated(model, torch.cat([first["sequences"], torch.tensor([[7, 8]])], 1), cache=cache)[0]

    model, plain = pair(GEMMA)
    with eagerly("DynamicCache"):
        assert_equal(second_turn(hp.jit(model)), second_turn(plain), **CLOSE)


@pytest.mark.parametrize(
    "cause, of_the_model, options",
    [
        ("beam_search", {}, {"num_beams": 3}),
        ("assisted_generation", {}, {"prompt_lookup_num_tokens": 2}),
        ("use_cache=False", {}, {"use_cache": False}),
        (
            "",
            {
                "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
                "max_position_embeddings": 6,
            },
            {},
        ),
    ],
)
def test_what_cannot_be_replayed_is_right(cause, of_the_model, options):
    (model, plain), ids = pair(LLAMA, **of_the_model), torch.tensor([[3, 4, 5, 3, 4]])
    with eagerly(cause):
        assert_equal(generated(hp.jit(model), ids, **options)[0], generated(plain, ids, **options)[0], **CLOSE)
    assert not {"__call__", "_prepare_cache_for_generation"} & vars(model).keys()


def test_an_adapter_is_replayed_and_may_be_switched_off():
    model, plain = pair(LLAMA)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, plain = (torch.manual_seed(0) and peft.get_peft_model(each, config).eval() for each in (model, plain))
    run, batch = hp.jit(model), prompts()
    assert_equal(generated(run, **batch)[0], generated(plain, **batch)[0], **CLOSE)
    with model.disable_adapter(), plain.disable_adapter():
        assert_equal(generated(run, **batch)[0], generated(plain, **batch)[0], **CLOSE)


def test_a_model_that_fails_on_a_static_cache_generates_eagerly():
    config = hf.FalconConfig(vocab_size=WORDS, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, alibi=True)
    plain, prompt = hf.FalconForCausalLM(config).eval(), prompts()
    model = hp.jit(hp.distribute_module(copy.deepcopy(plain), mesh(), {}))
    with pytest.warns(EagerWarning, match="test_generation.py:.* fails on a static cache"):
        assert_equal(model.generate(**prompt, **LENGTH), plain.generate(**prompt, **LENGTH))


def test_it_replays_in_inference_mode():
    (model, plain), prompt = pair(LLAMA, num_hidden_layers=1), prompts()
    with torch.inference_mode():
        assert_equal(hp.jit(model).generate(**prompt, **LENGTH), plain.generate(**prompt, **LENGTH))
