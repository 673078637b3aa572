"""`hp.load` against `from_pretrained`, and `hp.save` against `save_pretrained`."""

import copy
import itertools
import json
import os
import warnings
from unittest import mock

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers as hf

import hp
from hp import P, ShardingError
from hp.checkpoint.stored import Span
from tests.helpers import assert_equal
from tests.hf.families import FAMILIES, build, empty, mesh, prompts, sharded

MIXTRAL, LLAMA = "MixtralForCausalLM", "LlamaForCausalLM"
EXPERT = "model.layers.1.block_sparse_moe.experts.{}.{}.weight"


def assert_same_tensors(got, want):
    tensors = lambda model: dict(model.state_dict()) | dict(model.named_buffers())
    assert_equal(tensors(got), tensors(want), rtol=0, atol=0)


def contents(folder):
    def read(file):
        if file.suffix == ".safetensors":
            return {key: (x.dtype, x.tolist()) for key, x in safetensors.torch.load_file(file).items()}
        return json.loads(file.read_text()) if file.suffix == ".json" else file.read_text()

    return {str(file.relative_to(folder)): read(file) for file in folder.rglob("*") if file.is_file()}


def saved(model, folder, **options):
    """transformers writes from rank 0 only."""
    hp.distribute(torch.ones(1), mesh(), P())
    model.save_pretrained(folder, **options)
    hp.distribute(torch.ones(1), mesh(), P())
    return folder


def rewritten(folder, change):
    weights = safetensors.torch.load_file(file := folder / "model.safetensors")
    change(weights)
    safetensors.torch.save_file({key: x.clone() for key, x in weights.items()}, file)
    return folder


def both_ways(family, tmp_path):
    plain = build(family)
    with warnings.catch_warnings(action="error"):
        model = hp.load(saved(plain, tmp_path / "theirs"), sharded(empty(family)))
    assert_same_tensors(model, plain)
    hp.save(model, tmp_path / "ours", format="safetensors")
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")
    assert_same_tensors(hp.load(tmp_path / "ours", sharded(empty(family))), plain)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_loads_and_saves_as_in_transformers(family, tmp_path):
    both_ways(family, tmp_path)


def test_real_ranks_load_and_save_as_transformers_does(gloo, tmp_path):
    both_ways(MIXTRAL, tmp_path)


@pytest.mark.parametrize("family", [MIXTRAL, "GPTNeoXForCausalLM", "ViTForImageClassification"])
@pytest.mark.parametrize("format", ["safetensors", "dcp"])
def test_weights_under_the_modules_own_keys_still_load(family, format, tmp_path):
    """The first release exported them so."""
    hp.save(dict((plain := build(family)).state_dict()), tmp_path, format=format)
    assert_same_tensors(hp.load(tmp_path, sharded(empty(family))), plain)


def test_a_conversion_that_keeps_the_key_is_applied_only_to_published_weights(tmp_path):
    from transformers.core_model_loading import Interleave, Transpose, WeightConverter

    table = lambda: [
        WeightConverter("q_proj.weight", "q_proj.weight", [Transpose()]),
        WeightConverter("o_proj.weight", "o_proj.weight", [Interleave()]),
    ]
    with mock.patch(
        "transformers.conversion_mapping.get_checkpoint_conversion_mapping",
        lambda name: table() if name == "llama" else [] if name == "legacy" else None,
    ):
        plain = build(LLAMA)
        hp.save(dict(plain.state_dict()), tmp_path / "own", format="safetensors")
        hp.save(sharded(copy.deepcopy(plain)), tmp_path / "published", format="safetensors")
        key = "model.layers.0.self_attn.q_proj.weight"
        assert_equal(hp.load(tmp_path / "published")[key], plain.state_dict()[key].T)
        for folder in ("own", "published"):
            assert_same_tensors(hp.load(tmp_path / folder, sharded(empty(LLAMA))), plain)
            assert_same_tensors(hp.load(tmp_path / folder, sharded(empty(LLAMA).model)), plain.model)


def test_a_rank_reads_only_its_own_experts(gloo, tmp_path):
    saved(plain := build(MIXTRAL, num_local_experts=4, intermediate_size=512), tmp_path)
    model = hp.distribute_module(
        empty(MIXTRAL, num_local_experts=4, intermediate_size=512), mesh(), {r"experts\.": P(("dp", "tp"))}
    )
    with mock.patch.object(Span, "read", autospec=True, side_effect=Span.read) as read:
        hp.load(tmp_path, model)
    held = sum(hp.local_shards(x)[0].nbytes for x in model.parameters())
    assert held <= sum(call.args[0].length for call in read.call_args_list) < 1.05 * held
    assert_same_tensors(model, plain)


def in_files_of(size):
    return mock.patch("hp.hf.saving.LARGEST_FILE", size)


def test_a_large_model_is_exported_in_several_files_that_replace_the_old(backend, tmp_path):
    for step, size in enumerate([30_000, 30_000, 10**9, 20_000]):
        model = sharded(copy.deepcopy(plain := build(LLAMA)))
        with in_files_of(size):
            hp.save(model, tmp_path / "ours", format="safetensors")
        assert contents(tmp_path / "ours") == contents(saved(plain, tmp_path / str(step), max_shard_size=size))
    assert len(list((tmp_path / "ours").glob("model-*"))) > 2
    assert_same_tensors(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "ours"), plain)


def test_experts_are_exported_in_several_files(tmp_path):
    with in_files_of(10_000):
        hp.save(sharded(copy.deepcopy(plain := build(MIXTRAL))), tmp_path, format="safetensors")
    assert max(file.stat().st_size for file in tmp_path.glob("model-*")) < 12_000
    assert_same_tensors(hf.AutoModelForCausalLM.from_pretrained(tmp_path), plain)


def test_a_tied_weight_with_values_of_its_own_is_untied_on_every_rank(backend, tmp_path):
    plain = build(LLAMA)
    plain.lm_head.weight.data = plain.model.embed_tokens.weight.detach().clone()
    model = hp.load(saved(plain, tmp_path / "same"), sharded(empty(LLAMA, tie_word_embeddings=True)))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    plain.lm_head.weight.data[-1, -1] += 1  # in one rank's shard only
    with pytest.warns(UserWarning, match="lm_head.weight is tied in the model"):
        assert_same_tensors(hp.load(saved(plain, tmp_path / "apart"), model), plain)
    hp.save(model, tmp_path / "ours", format="safetensors")
    assert_same_tensors(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "ours"), plain)


@pytest.mark.parametrize("old_size", [40_000, 10**9])
def test_an_export_in_several_files_that_stops_anywhere_leaves_the_old_model_or_the_new(old_size, tmp_path):
    old, new, seen = build(LLAMA), build(LLAMA), set()
    for moment in itertools.count():
        with in_files_of(old_size):
            hp.save(old, tmp_path, format="safetensors")
        assert not [name for name in os.listdir(tmp_path) if "hp-" in name]
        calls, replace = itertools.count(), os.replace

        def stopping(*args, moment=moment, calls=calls, replace=replace):
            if next(calls) == moment:
                raise KeyboardInterrupt
            replace(*args)

        try:
            with in_files_of(40_000), mock.patch("os.replace", stopping):
                hp.save(new, tmp_path, format="safetensors")
            break
        except KeyboardInterrupt:
            got = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
            seen.add(is_new := torch.equal(got.lm_head.weight, new.lm_head.weight))
            assert_same_tensors(got, new if is_new else old)
    assert seen == ({False, True} if old_size == 40_000 else {False})


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda w: w.pop("model.norm.weight"), "lacks 'model.norm.weight'"),
        (lambda w: w.pop(EXPERT.format(1, "w2")), f"lacks '{EXPERT.format(1, 'w2')}'"),
        (lambda w: w.pop(EXPERT.format(2, "w3")), f"lacks '{EXPERT.format(2, 'w3')}'"),
        (lambda w: [w.pop(EXPERT.format(k, "w1")) for k in range(3)], f"lacks '{EXPERT.format(0, 'w1')}'"),
        (lambda w: w.update({EXPERT.format(1, "w1"): torch.ones(4, 32)}), rf"{EXPERT.format(1, 'w1')}' has the shape"),
        (lambda w: w.update({"lm_head.weight": torch.ones(4, 32)}), r"lm_head.weight.*\(4, 32\)"),
        (
            lambda w: w.update(
                {"lm_head.weight": torch.ones(53, 32).to(torch.float8_e4m3fn), "lm_head.scale": w["model.norm.weight"]}
            ),
            "'lm_head.weight' is quantised",
        ),
    ],
)
def test_a_folder_that_does_not_fit_is_told_by_key_and_changes_nothing(change, message, tmp_path):
    rewritten(saved(build(MIXTRAL), tmp_path), change)
    model = sharded(copy.deepcopy(before := build(MIXTRAL)))
    with pytest.raises(ShardingError, match=message):
        hp.load(tmp_path, model)
    assert_same_tensors(model, before)


def test_a_missing_file_is_named(tmp_path):
    (part := next(saved(build(MIXTRAL), tmp_path, max_shard_size=30_000).glob("model-00002-*"))).unlink()
    with pytest.raises(ShardingError, match=f"{part.name} is missing"):
        hp.load(tmp_path, model := sharded(empty(MIXTRAL)))
    assert all(x.is_meta for x in model.parameters())


@pytest.mark.parametrize("options, key", [({"num_hidden_layers": 3}, "layers.2"), ({"attention_bias": True}, "bias")])
def test_weights_of_a_larger_model_are_warned_of(options, key, tmp_path):
    with pytest.warns(UserWarning, match=f"no place for .*{key}"):
        hp.load(saved(build(LLAMA, **options), tmp_path), sharded(empty(LLAMA)))


def test_a_new_head_is_initialised_and_the_rest_is_loaded(tmp_path):
    plain = build("BertForMaskedLM")
    with torch.device("meta"):
        model = hf.BertForTokenClassification(plain.config)
    hp.distribute_module(model, mesh(), hp.fsdp(model, "dp"), init=model._init_weights)
    with pytest.raises(ShardingError, match="classifier.weight.*model.base_model"):
        hp.load(saved(plain, tmp_path), model)
    with warnings.catch_warnings(action="error"):
        assert_same_tensors(hp.load(tmp_path, model.base_model), plain.bert)


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "google/flan-t5-small"])
def test_a_published_model_loads_as_in_transformers(name):
    try:
        folder = huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{name} can't be downloaded")
    config = hf.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(hf, config.architectures[0])(config)
    with warnings.catch_warnings(action="ignore"):
        assert_same_tensors(hp.load(folder, sharded(model)), type(model).from_pretrained(folder))


# Adapters


def with_lora(model, name="default", **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config, name)


ADAPTED = {
    "lora": lambda model: with_lora(model, task_type="CAUSAL_LM"),
    "named": lambda model: with_lora(model, "other", modules_to_save=["lm_head"], use_dora=True),
    "prompt": lambda model: peft.get_peft_model(
        model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
    "added": lambda model: (
        model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)) or model
    ),
}


@pytest.mark.parametrize("kind", ADAPTED)
def test_the_export_of_an_adapted_model_is_the_adapter(kind, tmp_path):
    base = build(LLAMA)
    plain, other = ADAPTED[kind](copy.deepcopy(base)), ADAPTED[kind](copy.deepcopy(base))
    hp.save(sharded(copy.deepcopy(plain)), tmp_path / "ours", format="safetensors")
    ours, theirs = contents(tmp_path / "ours"), contents(saved(plain, tmp_path / "theirs"))
    for files in (ours, theirs):
        for name in [name for name in files if name.endswith("adapter_config.json")]:
            files[name]["target_modules"] = set(files[name].get("target_modules", ()))
    assert ours == theirs
    assert_same_tensors(hp.load(tmp_path / "theirs", sharded(other)), plain)


def test_an_empty_adapted_model_is_filled_from_the_base_and_the_adapter(backend, tmp_path):
    saved(plain := build(MIXTRAL), tmp_path / "base")
    adapt = lambda model: peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    hp.save(plain := adapt(plain), tmp_path / "adapter", format="safetensors")
    model, batch = hp.load(tmp_path / "base", sharded(adapt(empty(MIXTRAL)))), prompts()
    with pytest.raises(ShardingError, match="lora_A.*unfilled"):
        model(**batch)
    assert_same_tensors(hp.load(tmp_path / "adapter", model), plain)


def test_a_whole_adapted_model_still_loads(tmp_path):
    """The first release exported it so."""
    hp.save(dict((plain := with_lora(build(LLAMA))).state_dict()), tmp_path, format="safetensors")
    assert_same_tensors(hp.load(tmp_path, sharded(with_lora(build(LLAMA)))), plain)


def test_an_adapter_that_does_not_fit_is_told(tmp_path):
    saved(with_lora(build(LLAMA)), tmp_path)
    with pytest.raises(ShardingError, match="only an adapter"):
        hp.load(tmp_path, build(LLAMA))
    for modules, key in [(["q_proj"], "down_proj.lora_A"), (["q_proj", "down_proj", "k_proj"], "k_proj.lora_A")]:
        with pytest.raises(ShardingError, match=key):
            hp.load(tmp_path, peft.get_peft_model(build(LLAMA), peft.LoraConfig(r=2, target_modules=modules)))


def test_the_folders_decoding_settings_come_with_it_unless_the_model_has_its_own(tmp_path):
    (plain := build(LLAMA)).generation_config.update(eos_token_id=[2, 7], repetition_penalty=1.5)
    folder, own = saved(plain, tmp_path), sharded(empty(LLAMA))
    assert hp.load(folder, sharded(empty(LLAMA))).generation_config.eos_token_id == [2, 7]
    own.generation_config.max_new_tokens = 3
    assert hp.load(folder, own).generation_config.max_new_tokens == 3
    (folder / "generation_config.json").write_text("{")
    with pytest.raises(ShardingError, match="generation_config.json can't be read"):
        hp.load(folder, sharded(empty(LLAMA)))


def test_an_adapter_of_another_scale_is_refused_and_one_that_is_left_out_is_told(tmp_path):
    adapted = lambda alpha: peft.get_peft_model(build(LLAMA), peft.LoraConfig(lora_alpha=alpha))
    with pytest.raises(ShardingError, match="lora_alpha=32, and the model's adapter has 8"):
        hp.load(saved(adapted(32), tmp_path), sharded(adapted(8)))
    with pytest.warns(UserWarning, match="also has an adapter"):
        hp.load(saved(build(LLAMA), tmp_path), sharded(empty(LLAMA)))


def test_a_buffer_that_the_model_around_its_owner_computes(tmp_path):
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, vocab_size=9, ssm_multipliers=[2.0] * 5)
    config = hf.FalconH1Config(**sizes, num_attention_heads=2, num_key_value_heads=2, mamba_d_ssm=16, mamba_n_heads=2)
    with torch.device("meta"):
        model = hf.FalconH1ForCausalLM(config)
    plain = hf.FalconH1ForCausalLM(config)
    assert_same_tensors(hp.load(saved(plain, tmp_path), hp.distribute_module(model, mesh(), {})), plain)
