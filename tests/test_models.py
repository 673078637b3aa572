"""Tiny unmodified Hugging Face models, under each kind of parallelism, against plain torch."""

import functools
import re

import pytest
import torch
import transformers as hf

import hp
from hp import Interleaved, P
from tests.helpers import assert_equal, kinds

ROWS, LENGTH, WORDS = 6, 9, 53  # none divides by 4
SPECIAL = dict(vocab_size=WORDS, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False)
WIDTHS = dict(hidden_size=16, intermediate_size=32, num_attention_heads=4)
MESHES = {"dp": {"dp": 4}, "fsdp": {"dp": 4}, "tp": {"tp": 4}, "dp+tp": {"dp": 2, "tp": 2}, "sequence": {"sp": 4}}
MEGATRON = {
    r"c_attn\.weight": P(None, Interleaved("tp", groups=3)),
    r"c_attn\.bias": P(Interleaved("tp", groups=3)),
    r"c_fc\.weight|experts\.gate_up_proj": P(None, "tp"),
    r"c_fc\.bias|c_proj\.weight": P("tp"),
    r"experts\.down_proj": P(None, None, "tp"),
    r"\.(o|wo|o_proj|down_proj|output\.dense)\.weight": P(None, "tp"),
    r"\.(q|k|v|wi|query|key|value|intermediate\.dense|(q|k|v|gate|up)_proj|convolution)\.": P("tp"),
    r"wte|embed_tokens|lm_head|shared|word_embeddings": P("tp"),
}


def text():
    real = torch.arange(LENGTH) < torch.tensor([9, 5, 9, 2, 8, 9])[:, None]
    ids = torch.randint(3, WORDS, (ROWS, LENGTH)) * real
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}


def gpt2():
    dropout = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SPECIAL, **dropout, n_embd=16, n_layer=2, n_head=4)), text()


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SPECIAL, **WIDTHS, num_hidden_layers=2)), text()


def bert():
    dropout = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return hf.BertForMaskedLM(hf.BertConfig(**SPECIAL, **WIDTHS, **dropout, num_hidden_layers=2)), text()


def t5():
    sizes = dict(d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=4)
    config = hf.T5Config(**SPECIAL, **sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config), text()


def mixtral():
    config = hf.MixtralConfig(**SPECIAL, **WIDTHS, num_hidden_layers=1, num_key_value_heads=2, num_local_experts=4)
    return hf.MixtralForCausalLM(config), text()


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[6, 8], depths=[1, 1], layer_type="basic", num_labels=3)
    images = {"pixel_values": torch.randn(ROWS, 3, 22, 22), "labels": torch.randint(3, (ROWS,))}
    return hf.ResNetForImageClassification(config), images


def state_of(build):
    torch.manual_seed(0)
    model, batch = build()
    # Biases start at zero, which would hide one that is added on every rank.
    params = {name: p.detach() + torch.randn_like(p) / 20 for name, p in model.named_parameters()}
    buffers = {name: b.clone() for name, b in model.named_buffers()}
    return (lambda p, b, x: torch.func.functional_call(model, (p, b), (), x).loss), params, buffers, batch


def step(loss_of, params, buffers, batch):
    loss = loss_of({name: p.requires_grad_() for name, p in params.items()}, buffers, batch)
    loss.backward()
    return {"loss": loss.detach(), "buffers": buffers, "grads": {name: p.grad for name, p in params.items()}}


@functools.cache
def plain_step(build):
    return step(*state_of(build))


def weight_spec(plan, name):
    if "tp" in MESHES[plan]:
        return next((spec for pattern, spec in MEGATRON.items() if re.search(pattern, name)), P())
    return P("dp") if plan == "fsdp" else P()


def batch_spec(plan, x):
    if plan == "sequence" and x.ndim > 1:
        return P(*[None] * (x.ndim - 1), "sp")
    return P("dp") if "dp" in MESHES[plan] else P()


def checked_step(build, plan, stage=lambda fn: fn):
    """The log of one step, which gave plain torch's loss, gradients and buffers without the fallback."""
    mesh = hp.Mesh(tuple(MESHES[plan].values()), tuple(MESHES[plan]))
    loss_of, params, buffers, batch = state_of(build)
    specs = {n: weight_spec(plan, n) for n in params}, P(), {n: batch_spec(plan, x) for n, x in batch.items()}
    placed = hp.distribute((params, buffers, batch), mesh, specs)
    with hp.record() as log:
        got = step(stage(hp.shard(mesh, None, None)(loss_of)), *placed)
    assert_equal(got, plain_step(build), rtol=2e-4, atol=2e-4)
    assert not log.fallbacks
    return log


@pytest.mark.parametrize("plan", MESHES)
@pytest.mark.parametrize("build", [gpt2, llama, bert, t5, mixtral, resnet])
def test_a_step_is_plain_torchs(build, plan):
    checked_step(build, plan)


@pytest.mark.parametrize("build, plan", [(llama, "dp+tp"), (mixtral, "dp+tp"), (resnet, "sequence")])
def test_a_jitted_step_is_plain_torchs(build, plan):
    checked_step(build, plan, hp.jit)


def test_a_step_on_real_ranks(gloo):
    checked_step(llama, "dp+tp")


@pytest.mark.parametrize("build", [gpt2, llama])
def test_tensor_parallelism_takes_only_megatrons_all_reduces(build):
    """Two a layer each way, one each for the embedding and the head, and four small ones for the loss."""
    assert kinds(checked_step(build, "tp")) == ["all_reduce"] * 14


def test_a_residual_and_the_gradients_of_q_k_and_v_are_reduced_together():
    """BERT normalises after the residual, so its gradient meets the pending ones before anything reads them."""
    assert kinds(checked_step(bert, "tp")).count("all_reduce") == 14


@pytest.mark.parametrize("build", [gpt2, llama])
def test_data_parallelism_reduces_only_the_gradients_and_the_loss(build):
    log = checked_step(build, "dp")
    own = [c for c in log.collectives if "masking_utils" not in c.where]
    assert kinds(log) == ["all_reduce"] * len(log.collectives)
    assert len(own) == len(plain_step(build)["grads"]) + 2  # the loss is a sum and a count
