"""Tiny models of transformers, by family."""

import copy
import warnings

import torch
import transformers as hf

import hp

WORDS = 53
TOKENS = dict(vocab_size=WORDS, pad_token_id=0, bos_token_id=1, eos_token_id=2)
BLOCKS = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_hidden_layers=2, initializer_range=0.3)
DENSE = TOKENS | BLOCKS | dict(num_key_value_heads=2)
EXPERTS = DENSE | dict(num_experts_per_tok=2)
IMAGES = BLOCKS | dict(image_size=8, patch_size=4)
BOTH_SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in dict(layers=1, attention_heads=4, ffn_dim=48).items()
}
BART = TOKENS | BOTH_SIDES | dict(d_model=32, decoder_start_token_id=1, init_std=0.3)
LATENT = dict(
    kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8, num_key_value_heads=4
)
ROUTED = dict(n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1, moe_intermediate_size=16)
SLIDING = dict(head_dim=8, sliding_window=6, layer_types=["sliding_attention", "full_attention"])

DECODERS = {
    "LlamaForCausalLM": DENSE,
    "MistralForCausalLM": DENSE | dict(sliding_window=6),
    "Qwen2ForCausalLM": DENSE | dict(tie_word_embeddings=True),
    "Gemma2ForCausalLM": DENSE | SLIDING,
    "Phi3ForCausalLM": DENSE,
    "GPT2LMHeadModel": TOKENS | dict(n_embd=32, n_layer=2, n_head=4, initializer_range=0.3),
    "GPTNeoXForCausalLM": TOKENS | BLOCKS,
    "MixtralForCausalLM": EXPERTS | dict(num_local_experts=3),
    "Qwen3MoeForCausalLM": EXPERTS | dict(num_experts=11, moe_intermediate_size=16, head_dim=8),
    "DeepseekV3ForCausalLM": EXPERTS | LATENT | ROUTED,
    "GptOssForCausalLM": EXPERTS | SLIDING | dict(num_local_experts=4),
}
ENCODER_DECODERS = {
    "T5ForConditionalGeneration": TOKENS
    | dict(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, decoder_start_token_id=0, initializer_factor=3.0),
    "BartForConditionalGeneration": BART,
    "MarianMTModel": BART,
}
OTHERS = {
    "BertForMaskedLM": TOKENS | BLOCKS,
    "NomicBertModel": TOKENS | BLOCKS,
    "ViTForImageClassification": IMAGES,
    "Dinov2Model": IMAGES | dict(use_swiglu_ffn=True),
    "ResNetForImageClassification": dict(embedding_size=4, hidden_sizes=[6, 8], depths=[1, 1]),
    "LlavaForConditionalGeneration": dict(
        text_config=DENSE | dict(model_type="llama"), vision_config=IMAGES | dict(model_type="clip_vision_model")
    ),
}
FAMILIES = DECODERS | ENCODER_DECODERS | OTHERS


def build(family, **options):
    kind = getattr(hf, family)
    return kind(kind.config_class(**copy.deepcopy(FAMILIES[family] | options))).eval()


def empty(family, **options):
    with torch.device("meta"):
        return build(family, **options)


def mesh():
    return hp.Mesh((2, 2), ("dp", "tp"))


def tensor_parallel(model):
    """The model's own plan, if it has one."""
    with warnings.catch_warnings(action="ignore"):
        return hp.tp_plan(model, "tp") if model._tp_plan else {}


def sharded(model):
    return hp.distribute_module(model, mesh(), hp.fsdp(model, "dp", tensor_parallel(model)))


def prompts():
    """Three rows, padded on the left."""
    real = torch.arange(5) >= torch.tensor([0, 3, 1])[:, None]
    return {"input_ids": torch.randint(3, WORDS, (3, 5)) * real, "attention_mask": real.long()}
