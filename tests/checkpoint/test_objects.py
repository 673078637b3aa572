"""Modules, optimizers and schedulers are loaded in place; Hugging Face folders are read and written."""

import copy
import functools

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict

import hp
from hp import P, ShardingError
from tests.helpers import assert_equal, line, square

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.1, momentum=0.9),
    "adamw": optim.AdamW,
    "fused": functools.partial(optim.AdamW, fused=True),
    "adafactor": optim.Adafactor,
    "muon": lambda params: optim.Muon([p for p in params if p.ndim == 2]),
}


def network(device="cpu"):
    with torch.device(device):
        model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 3))
    model[0].bias = None  # batch norm makes its gradient pure rounding error
    model[3].weight = model[0].weight
    return model


def run(model, name="adamw"):
    optimizer = OPTIMIZERS[name](list(model.parameters()))
    return {"model": model, "optimizer": optimizer, "scheduler": optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)}


def train(state, steps=2):
    x = torch.linspace(0, 40, 48).sin().view(8, 6)
    for _ in range(steps):
        state["model"].zero_grad()
        state["model"](x).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return state


def tiny_gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11))


def on_meta(kind, config, mesh):
    with torch.device("meta"):
        model = kind(config)
    return hp.distribute_module(model, mesh, hp.fsdp(model, "x"))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_resumes_on_another_mesh_from_the_meta_device(name, backend, tmp_path):
    fresh = lambda: run(hp.distribute_module(network(), square(), {r"[04]\.weight": P("x", "y")}), name)
    first = train(fresh())
    hp.save(first | {"step": 2}, tmp_path)
    second = run(hp.distribute_module(network("meta"), line(), {r"[04]\.weight": P(None, "x")}), name)
    params = list(second["model"].parameters())
    assert hp.load(tmp_path, second | {"step": 0}) == second | {"step": 2}
    assert list(map(id, params)) == list(map(id, second["model"].parameters()))
    for part in ("model", "scheduler"):
        assert_equal(second[part].state_dict(), hp.gather(first[part].state_dict()), rtol=0, atol=0)
    states = [hp.gather(side["optimizer"].state_dict()["state"]) for side in (first, second)]
    assert_equal(*states, rtol=0, atol=0)
    for param, state in second["optimizer"].state.items():
        assert all(hp.layout_of(x) == hp.layout_of(param) for x in state.values() if x.shape == param.shape)
    plain = train(hp.load(tmp_path, run(network("meta"), name)))
    assert plain["model"][3].weight is plain["model"][0].weight
    if name != "muon":  # it iterates in bfloat16, where the order of a sum shows
        assert_equal(train(second)["model"].state_dict(), plain["model"].state_dict())
    unbroken = hp.gather(train(first)["model"].state_dict())
    assert_equal(train(hp.load(tmp_path, fresh()))["model"].state_dict(), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_run_that_torch_saved_resumes(by_name, tmp_path):
    first = train(run(network()))
    model, optimizer = get_state_dict(first["model"], first["optimizer"])
    dcp.save(first | {"model": model, "optimizer": optimizer} if by_name else first, checkpoint_id=tmp_path)
    second = hp.load(tmp_path, run(hp.distribute_module(network(), line(), {r"4\.weight": P("x")})))
    assert_equal(train(second)["model"].state_dict(), train(first)["model"].state_dict())


def test_torch_loads_our_module_and_optimizer(tmp_path):
    first, second = train(run(network())), train(run(network()), 1)
    del first["scheduler"], second["scheduler"]
    hp.save(first, tmp_path)
    dcp.load(second, checkpoint_id=tmp_path)
    assert_equal(second["model"].state_dict(), first["model"].state_dict())
    assert_equal(second["optimizer"].state_dict()["state"], first["optimizer"].state_dict()["state"])


@pytest.mark.parametrize(
    "make",
    [
        lambda o: optim.lr_scheduler.LambdaLR(o, lambda step: 1 / (step + 1)),
        lambda o: optim.lr_scheduler.OneCycleLR(o, 0.01, total_steps=10),
        lambda o: optim.lr_scheduler.CyclicLR(o, 0.001, 0.01, 2),
        lambda o: optim.lr_scheduler.SequentialLR(
            o, [optim.lr_scheduler.LinearLR(o), optim.lr_scheduler.CosineAnnealingLR(o, 5)], [3]
        ),
    ],
)
def test_a_schedule_goes_on_where_it_was(make, tmp_path):
    models = network(), network()
    first, second = (
        {"model": m, "optimizer": (o := optim.AdamW(m.parameters())), "scheduler": make(o)} for m in models
    )
    hp.save(train(first), tmp_path)
    assert train(hp.load(tmp_path, second))["scheduler"].get_last_lr() == train(first)["scheduler"].get_last_lr()


class Picky:
    def state_dict(self):
        return {"good": True}

    def load_state_dict(self, state):
        if not state["good"]:
            raise RuntimeError("no good")


def test_a_failed_load_changes_nothing(tmp_path):
    hp.save(train(run(network())) | {"picky": {"good": False}}, tmp_path)
    state = run(network())
    params, snapshot = list(state["model"].parameters()), lambda: repr([part.state_dict() for part in state.values()])
    before = snapshot()
    for more, message in [
        ({"lost": None}, r"\['lost'\] is not in"),
        ({"picky": Picky()}, "no good"),
        ({"optimizer": optim.AdamW(params[1:])}, r"groups of \[5\] parameters, but .* \[6\]"),
        ({"optimizer": optim.AdamW(params[::-1])}, r"\['state'\]\[0\]\['exp_avg'\] .* can't fill"),
        ({"optimizer": optim.SGD(params)}, r"\['momentum'\] is not in"),
        ({"optimizer": optim.AdamW(network("meta").parameters())}, "on the meta device"),
        ({"scheduler": optim.lr_scheduler.StepLR(optim.SGD(params), 1)}, r"\['step_size'\] is not in"),
    ]:
        with pytest.raises(ShardingError, match=message):
            hp.load(tmp_path, state | more)
        assert snapshot() == before


def test_a_module_that_differs_from_the_checkpoint_is_told(tmp_path):
    state = network().state_dict()
    hp.save({name: x for name, x in state.items() if name != "4.bias"}, tmp_path)
    with pytest.raises(ShardingError, match=r"\['4.bias'\] is not in"):
        hp.load(tmp_path, network("meta"))
    hp.save(state | {"3.weight": torch.ones(6, 6)}, tmp_path)
    with pytest.raises(ShardingError, match="tied in the module, but differ"):
        hp.load(tmp_path, network())
    hp.save(state | {"5.weight": torch.ones(1)}, tmp_path)
    with pytest.warns(UserWarning, match=r"no place for \['5.weight'\]"):
        hp.load(tmp_path, network())
    model = network("meta")
    model.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    hp.save(state, tmp_path)
    with pytest.raises(ShardingError, match=r"\['table'\] is on the meta device"):
        hp.load(tmp_path, model)


def test_safetensors_agree_with_the_library(backend, tmp_path):
    mesh = line()
    plain = {"flag": torch.rand(3) > 0.5, "big": torch.randn(2, 600, 500), "half": torch.randn(5, 3).bfloat16()}
    whole = {"empty": torch.ones(0, 2), "scalar": torch.tensor(3)}
    hp.save(hp.distribute(plain, mesh, P("x")) | whole, tmp_path / "ours.safetensors", format="safetensors")
    assert_equal(safetensors.torch.load_file(tmp_path / "ours.safetensors"), plain | whole)
    safetensors.torch.save_file(plain | whole, theirs := tmp_path / f"{mesh.local_coords[0]['x']}.safetensors")
    for file in (theirs, tmp_path / "ours.safetensors"):
        assert_equal(hp.load(file), plain | whole)
        assert_equal(hp.load(file, {"big": hp.Layout(mesh, (2, 600, 500), P(None, "x"))}), {"big": plain["big"]})


def test_from_pretrained_opens_an_export(tmp_path):
    plain = tiny_gpt2()
    model = copy.deepcopy(plain)
    model.config.dtype = torch.bfloat16  # as in a model that was published in it
    hp.save(hp.distribute_module(model, line(), hp.fsdp(model, "x")), tmp_path, format="safetensors")
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and opened.lm_head.weight is opened.transformer.wte.weight
    assert_equal(opened.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_equal(hp.load(tmp_path), dict(plain.state_dict()))


def test_a_folder_with_an_index_loads_with_or_without_the_head(tmp_path):
    plain = tiny_gpt2()
    plain.save_pretrained(tmp_path, max_shard_size=2000)
    for want in (plain, plain.transformer):
        assert_equal(hp.load(tmp_path, on_meta(type(want), plain.config, line())).state_dict(), want.state_dict())
    (part := next(tmp_path.glob("model-00002-*"))).unlink()
    with pytest.raises(ShardingError, match=f"{part.name} is missing"):
        hp.load(tmp_path)


@pytest.mark.parametrize(
    "name, kind",
    [
        ("distilbert/distilgpt2", "GPT2LMHeadModel"),
        ("openai-community/gpt2", "GPT2LMHeadModel"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
    ],
)
def test_published_models_load_into_shards(name, kind):
    try:
        folder = huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{name} can't be downloaded")
    plain = getattr(transformers, kind).from_pretrained(folder)
    got = hp.load(folder, on_meta(type(plain), plain.config, line())).state_dict()
    assert all(torch.equal(hp.gather(got[key]), want) for key, want in plain.state_dict().items())
