"""`tp_plan` against the plans of the installed transformers."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
import transformers as hf

import hp
from hp import P
from tests.helpers import assert_equal, kinds
from tests.hf.families import build, empty, mesh, prompts, tensor_parallel


def test_every_style_of_transformers_is_known():
    from transformers.distributed import expert_parallel, tensor_parallel  # noqa: F401  # they register the styles
    from transformers.distributed.parallel_utils import ALL_PARALLEL_STYLES

    plans = {}
    for style in ALL_PARALLEL_STYLES:
        (model := torch.nn.ModuleDict({"layer": torch.nn.Linear(4, 4, bias=False)}))._tp_plan = {"layer": style}
        plans[style] = list(hp.tp_plan(model, "tp").values())
    assert (plans["unit_rowwise"], plans["grouped_gemm"], plans["local_params"]) == ([P(None, "tp")], [P("tp")], [])


@pytest.mark.parametrize("family", ["MixtralForCausalLM", "GptOssForCausalLM"])
def test_experts_are_split_as_an_mlp_is_and_never_gathered(family):
    model, batch = copy.deepcopy(plain := build(family, num_hidden_layers=2)), prompts()
    hp.distribute_module(model, mesh(), tensor_parallel(model))
    experts = model.model.layers[0].mlp.experts
    assert all(2 * hp.local_shards(x)[0].numel() == x.numel() for x in (experts.gate_up_proj, experts.down_proj))
    with hp.record() as log:
        (loss := model(**batch, labels=batch["input_ids"]).loss).backward()
    (want := plain(**batch, labels=batch["input_ids"]).loss).backward()
    gradients = lambda model: {name: x.grad for name, x in model.named_parameters()}
    assert_equal([loss, gradients(model)], [want, gradients(plain)], rtol=2e-4, atol=2e-4)
    assert set(kinds(log)) == {"all_reduce"}


def test_a_large_weight_that_stays_whole_is_warned_of():
    with torch.device("meta"):
        mixtral, oss = (
            hf.MixtralForCausalLM(hf.MixtralConfig(num_hidden_layers=1)),
            hf.GptOssConfig(num_hidden_layers=1),
        )
        oss = hf.GptOssForCausalLM(oss)
    with warnings.catch_warnings(action="error"):
        hp.tp_plan(mixtral, "tp"), hp.tp_plan(empty("Qwen2ForCausalLM"), "tp")
    with pytest.warns(UserWarning, match=r"leaves .*q_proj.weight.* whole on every rank") as caught:
        hp.tp_plan(oss, "tp")
    assert caught[0].filename == __file__


def test_hp_needs_no_transformers():
    program = """
import sys, tempfile
sys.modules["transformers"] = None
import torch, hp
model = hp.distribute_module(torch.nn.Linear(2, 2), hp.Mesh((2,), ("x",)), {"weight": hp.P("x")})
hp.jit(model)(torch.ones(2))
with tempfile.TemporaryDirectory() as folder:
    hp.save(model, folder, format="safetensors"), hp.load(folder, model)
print("fine")
hp.hf
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "fine\n" and 'pip install ".[hf]"' in done.stderr
