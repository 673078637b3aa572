"""What `auto` chooses, and that its choices are right."""

import collections
import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp
from hp import Interleaved, P, ShardingError
from hp.planning.candidates import Role
from hp.planning.search import Search
from tests.helpers import assert_equal, mostly_long
from tests.hf import families
from tests.pipeline.staged import batch_for
from tests.planning.programs import H100, SLOW, applied, blank, specs, training, transformer

PAIR = hp.Mesh((2,), ("x",), backend="simulated")


def chosen(model, batch, mesh, hardware=H100, **options):
    return hp.auto(training(model), batch, mesh=mesh, module=model, hardware=hardware, **options)


def test_one_row_gets_megatrons_plan_whatever_the_names():
    model, x = transformer(8, 8192, 64), blank(1, 64, 8192)
    choice = chosen(model, x, 8)
    assert (choice.shape, choice.in_specs, choice.outputs) == ((8,), (P(),), {})
    (axis,), found = choice.axis_names, {name[2:]: spec for name, spec in specs(choice, model).items() if len(spec)}
    fused, rows = P(Interleaved(axis, 3)), P(None, axis)
    assert found == {
        "b.weight": fused,
        "b.bias": fused,
        "c.weight": rows,
        "e.weight": P(axis),
        "e.bias": P(axis),
        "f.weight": rows,
    }
    report = hp.explain(hp.jit(applied(choice, training(model), model, "abstract")), x)
    assert collections.Counter(c.kind for c in report.collectives) == {"all_reduce": 4 * 8}
    assert (report.seconds(H100), report.peak_bytes) == pytest.approx((choice.seconds, choice.peak_bytes), rel=0.02)


def test_a_small_model_with_a_large_batch_gets_data_parallelism():
    choice = chosen(transformer(2, 128, 4), blank(4096, 128, 128), 8)
    assert (choice.shape, choice.in_specs, choice.plan) == ((8,), (P("dp"),), {})


def test_one_long_row_is_split_by_position_and_evenly():
    choice = chosen(transformer(2, 256, 2), blank(1, 1 << 17, 256), 8)
    assert isinstance(choice.in_specs[0][1], Interleaved) and "context" in choice.description


def test_many_tokens_under_tensor_parallelism_are_split_between_blocks():
    choice = chosen(transformer(2, 16384, 128), blank(1, 4096, 16384), 8)
    assert choice.outputs == {r"^\d+\.a$": P(), r"^\d+\.d$": P()} | dict.fromkeys(
        [r"^\d+\.c$", r"^\d+\.f$"], P(None, "tp")
    )


def test_experts_stay_put():
    model = families.empty("MixtralForCausalLM", hidden_size=1024, intermediate_size=16384, num_local_experts=8)
    step = training(model.bfloat16(), lambda model, ids: model(ids, labels=ids).loss)
    choice = hp.auto(step, blank(8, 4096, dtype=torch.long), mesh=hp.Mesh((8,), ("x",)), module=model, hardware=H100)
    assert specs(choice, model)["model.layers.1.mlp.experts.down_proj"] == P("x") == choice.in_specs[0]


def test_a_function_of_tensors_keeps_its_specs_from_step_to_step(backend):
    def step(weights, x):
        grads, loss = torch.func.grad_and_value(lambda w: (F.gelu(x @ w["up"]) @ w["down"]).square().mean())(weights)
        return {name: weights[name] - grads[name] for name in weights}, loss

    weights, x = {"up": torch.randn(8, 64), "down": torch.randn(64, 8)}, torch.randn(1, 8)
    choice = hp.auto(step, weights, x, mesh=4, hardware=SLOW)
    assert choice.in_specs[0] == choice.out_specs[0] == {"up": P(None, "tp"), "down": P("tp")}
    assert_equal(hp.jit(applied(choice, step))(weights, x), step(weights, x), rtol=1e-4, atol=1e-3)


@pytest.mark.long
def test_inference():
    model = transformer(2, 8192, 64)
    with torch.no_grad():
        one, many = (hp.auto(model, blank(rows, 16, 8192), mesh=4, module=model, hardware=H100) for rows in (1, 4096))
    assert (one.axis_names, many.axis_names, many.plan) == (("tp",), ("dp",), {})


@pytest.mark.parametrize(
    "family",
    mostly_long(sorted(families.FAMILIES), "GPT2LMHeadModel", "MixtralForCausalLM"),
)
def test_a_choice_gives_the_unsharded_answer(family):
    options = {"initializer_factor": 1.0} if "T5" in family else {"image_token_index": 3} if "Llava" in family else {}
    model = copy.deepcopy(plain := families.build(family, **options))
    batch = batch_for("Image" if family == "Dinov2Model" else family)
    if family.endswith("Model") and "LM" not in family and "MT" not in family:
        del batch["labels"]
    if "Llava" in family:  # each row ends with the four patches of an image
        batch["input_ids"] = torch.cat([batch["input_ids"][:, :-4].clamp(min=4), torch.full((3, 4), 3)], 1)
        batch["pixel_values"] = torch.randn(3, 3, 8, 8)
    loss = lambda model, batch: model(**batch)[0].square().mean()
    mesh = hp.Mesh((4,), ("x",))  # for three rows, so that they can't take the axis
    choice = hp.auto(training(model, loss), batch, mesh=mesh, module=model, hardware=SLOW)
    assert choice.plan or choice.in_specs != (P(),)
    assert_equal(
        applied(choice, training(model, loss), model)(batch), training(plain, loss)(batch), rtol=1e-3, atol=1e-4
    )
    assert_equal(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "case", mostly_long([(2, 2, 8192, 256), (4, 2, 8192, 256), (4, 1, 512, 2048), (6, 3, 768, 768)], (2, 2, 8192, 256))
)
def test_an_exhaustive_search_finds_nothing_better(monkeypatch, case):
    ranks, rows, length, width = case
    searches, original = [], Search.fastest
    monkeypatch.setattr(Search, "fastest", lambda self, memory: searches.append(self) or original(self, memory))
    choice, (search,) = chosen(transformer(1, width, 4), blank(rows, length, width), ranks), searches
    space, seconds = search.space, {}
    rest = list(space.candidates())
    for candidate in rest:
        seconds[candidate] = search.subject.trial(space.specs(candidate), H100, []).timing.seconds
        rest += [variant for variant in space.variants(candidate) if variant not in rest]
    assert {axis.role for candidate in seconds for axis in candidate.axes} >= {Role.TENSOR, Role.SEQUENCE}
    assert choice.seconds == min(seconds.values())


def test_less_memory_means_another_plan_and_too_little_says_what_would_do():
    model, x = transformer(1, 512, 4), blank(8, 8, 512)
    ask = lambda **options: hp.auto(
        training(model, kind=torch.optim.Adam), x, mesh=2, module=model, hardware=H100, **options
    )
    free = ask()
    with pytest.raises(ShardingError, match="no plan fits in 1,000 bytes.*more ranks") as error:
        ask(memory=1000)
    least = int(re.search(r"needs is ([\d,]+) bytes", str(error.value))[1].replace(",", ""))
    assert ask(memory=least).peak_bytes == least < free.peak_bytes


def test_what_is_pinned_is_kept():
    model, pinned = transformer(2, 8192, 64), {r"0\.e\.weight": P(), r"1\.a\.weight": P("rows")}
    for mesh in (hp.Mesh((2, 2), ("rows", "columns")), 4):
        choice = chosen(model, blank(1, 64, 8192), mesh, pinned=pinned)
        found = specs(choice, model)
        assert (found["0.e.weight"], found["1.a.weight"]) == (P(), P("rows")) and len(found["1.e.weight"])


def test_stages_are_kept_and_the_other_axis_is_searched():
    model, mesh = copy.deepcopy(plain := transformer(2, 16, 2, "cpu")), hp.Mesh((2, 2), ("pp", "x"))
    micros, run = list(torch.randn(3, 32, 1, 16).double()), hp.pipeline(lambda x: model(x).square().mean())
    choice = hp.auto(run, micros, mesh=mesh, module=model, hardware=SLOW, pinned=hp.stages(model, mesh, "pp"))
    assert all(spec.on == {"pp": int(name[0])} for name, spec in specs(choice, model).items())
    assert choice.in_specs == (P("x"),) and choice.timing.bubble > 0
    assert_equal(applied(choice, run, model)(micros), torch.stack([plain(x).square().mean() for x in micros]))


def test_it_changes_nothing_and_chooses_the_same_each_time(capsys):
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 8), nn.Tanh()).double() for _ in range(7)), nn.BatchNorm1d(3).double()
    )
    optimizer, x, seen = torch.optim.Adam(model.parameters()), torch.randn(4, 3, 8).double(), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model[0][0].weight.register_hook(seen.append)

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward(), optimizer.step(), scheduler.step()

    step(x)
    state = lambda: [x, model.state_dict(), [w.grad for w in model.parameters()], optimizer.state_dict()["state"]]
    before, layers, schedule = copy.deepcopy(state()), list(model.modules()), scheduler.state_dict()
    first, second = (hp.auto(step, x, mesh=2, module=model, hardware=SLOW) for _ in range(2))
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert first == second and layers == list(model.modules()) and schedule == scheduler.state_dict()
    assert "hp.auto: traced 1 of" in capsys.readouterr().err
    step(x)
    assert len(seen) == 2 and all(type(w) is nn.Parameter for w in model.parameters())


@pytest.mark.parametrize("is_called", [True, False])
def test_a_deep_chain_of_matrices_is_split_by_columns_and_rows_in_turn(is_called):
    model = nn.ModuleList(nn.Linear(32768, 32768, device="meta", dtype=torch.bfloat16) for _ in range(8))

    def loss(model, x):
        for layer in model:
            x = (layer(x) if is_called else F.linear(x, layer.weight, layer.bias)).tanh()
        return x.square().mean()

    choice = hp.auto(training(model, loss), blank(16, 32768), mesh=PAIR, module=model, hardware=H100)
    found = [spec for name, spec in specs(choice, model).items() if "weight" in name]
    assert set(found) == {P("x"), P(None, "x")} and all(a != b for a, b in zip(found, found[1:]))


@pytest.mark.parametrize("is_a_buffer", [True, False])
def test_a_cache_of_keys_is_split_by_heads(is_a_buffer):
    model, keys = nn.Linear(4096, 4096, device="meta", dtype=torch.bfloat16), blank(1, 32, 1 << 20, 128)
    if is_a_buffer:
        model.register_buffer("keys", keys)

    def decode(x, given=None):
        keys = model.keys if is_a_buffer else given
        return F.scaled_dot_product_attention(model(x).view(1, 32, 1, 128), keys, keys)

    with torch.no_grad():
        choice = hp.auto(decode, blank(1, 4096), *[keys] * (not is_a_buffer), mesh=8, module=model, hardware=H100)
    assert choice.peak_bytes < keys.nbytes / 7 and choice.axis_names == ("tp",)


@pytest.mark.parametrize("kind", [functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.Adafactor])
def test_the_figures_are_those_of_a_steady_step(kind):
    step, x = training(model := nn.Linear(256, 256), kind=kind), torch.randn(4, 256)
    choice = hp.auto(step, x, mesh=2, module=model, hardware=SLOW)
    (step := hp.jit(applied(choice, step, model)))(x)
    report = hp.explain(step, x)
    assert (report.seconds(SLOW), report.peak_bytes) == pytest.approx((choice.seconds, choice.peak_bytes), rel=0.02)


def test_a_plan_does_not_win_by_leaving_the_work_to_other_ranks():
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(16, 256))
    step = training(model, lambda model, x: model[1](model[0](x)[:, 48:]).sum())
    choice = hp.auto(step, x := torch.randn(1, 8), mesh=4, module=model, hardware=SLOW)
    report = hp.explain(hp.jit(applied(choice, step, model, "simulated")), x)
    assert report.seconds(SLOW) == pytest.approx(choice.seconds, rel=0.05)


def test_it_warns_of_what_it_guesses_or_cannot_shard():
    model, x = nn.Linear(1024, 1024), torch.ones(2, 1024)
    with pytest.warns(UserWarning, match="hp.jit will refuse"):
        hp.auto(lambda x: model(x).sum().item(), x, mesh=1, module=model, hardware=H100)
    with pytest.warns(UserWarning, match="stay whole on every rank. Pass the model as module="):
        hp.auto(lambda x: model(x), x, mesh=1, hardware=H100)


def test_a_given_mesh_prints_with_its_options():
    mesh, names = hp.Mesh((2,), ("x",), ranks=(1, 0), rng="sharded"), {}
    exec(str(hp.auto(torch.sin, torch.ones(4), mesh=mesh, hardware=H100)), names)
    assert names["mesh"] == mesh


def test_a_choice_prints_as_code():
    model = nn.ModuleDict({"it's\n(odd)": transformer(1, 16384, 128)})
    step = training(model, lambda model, x: next(iter(model.values()))(x).sum())
    choice, names = hp.auto(step, blank(2, 4096, 16384), mesh=16, module=model, hardware=H100), {}
    exec(str(choice), names)
    assert [names[key] for key in ("plan", "outputs", "in_specs", "out_specs")] == [
        choice.plan,
        choice.outputs,
        choice.in_specs,
        choice.out_specs,
    ]
    assert names["mesh"].shape == choice.shape and "% slower, with more" in str(choice)


def test_all_ranks_measure_the_same_and_choose_the_same(gloo):
    model = copy.deepcopy(plain := transformer(1, 16, 4, "cpu"))
    choice, found = hp.auto(training(model), x := torch.randn(4, 8, 16).double(), mesh=4, module=model), [None] * 4
    torch.distributed.all_gather_object(found, str(choice))
    assert len(set(found)) == 1
    assert_equal(hp.jit(applied(choice, training(model), model))(x), training(plain)(x))


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(mesh=0), "mesh.* can't be 0"),
        (dict(mesh=(2, 2)), r"can't be \(2, 2\)"),
        (dict(memory=-1), "memory can't be -1"),
        (dict(hardware="h100"), "not an hp.Hardware"),
        (dict(pinned={"nothing": P()}), "nothing"),
        (dict(mesh=PAIR, pinned={"weight": P("y")}), "pinned, for weight"),
        (dict(mesh=3, pinned={"weight": P(on={"pp": 1})}), "no multiple"),
        (dict(module=nn.LazyLinear(2)), "weight has no shape yet"),
        (dict(module=hp.distribute_module(nn.Linear(2, 2), PAIR, {})), "weight is sharded already"),
    ],
)
def test_bad_input(options, message):
    model = nn.Linear(2, 2)
    with pytest.raises(ShardingError, match=message):
        hp.auto(model, torch.ones(2), **dict(mesh=2, module=model, hardware=H100) | options)


def test_the_steps_own_error_comes_through_and_leaves_the_module_whole():
    model = transformer(7, 8, 2, "cpu")
    with pytest.raises(RuntimeError, match="shape"):
        chosen(model, torch.ones(2, 3, 9).double(), 2)
    assert model(torch.ones(2, 3, 8).double()).isfinite().all()
