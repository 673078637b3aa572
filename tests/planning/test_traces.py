"""What `explain` and `auto` leave behind in Python's state: no tensor without data."""

import copy
import functools

import pytest
import torch
import transformers
from torch import nn

import hp
from tests.helpers import assert_equal
from tests.hf import families
from tests.planning.programs import H100

LOOKS = {
    "explain": lambda step, *args, module: hp.explain(step, *args),
    "auto": functools.partial(hp.auto, mesh=2, hardware=H100),
}
each = pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)


def stateful(model):
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    table, model.offset = functools.cache(lambda size: torch.arange(size).sin()), None

    def step(x):
        if model.offset is None:
            model.offset = torch.ones(4)
        optimizer.param_groups[0]["lr"] *= 0.5
        optimizer.zero_grad()
        scaler.scale(model(x + table(4) + model.offset).square().sum()).backward()
        scaler.step(optimizer), scaler.update()

    return step


@each
def test_training_goes_on_as_if_nobody_had_looked(look):
    model, x = copy.deepcopy(plain := nn.Linear(4, 4)), torch.randn(2, 4)
    steps = stateful(model), stateful(plain)
    for _ in range(2):
        look(steps[0], x, module=model)
        for step in steps:
            step(x)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_scaled_step_is_explained_with_its_update():
    model = nn.Linear(4, 4096)
    assert hp.explain(stateful(model), torch.randn(2, 4)).peak_bytes > 4 * model.weight.nbytes


@each
@torch.no_grad()
def test_a_cache_among_the_arguments_keeps_its_keys(look):
    model, cache, ids = (
        families.build("LlamaForCausalLM", num_hidden_layers=1),
        transformers.DynamicCache(),
        torch.randint(9, (2, 5)),
    )
    model(ids[:, :4], cache=cache)
    decode = lambda ids, cache: model(ids, cache=cache).logits
    look(decode, ids[:, 4:], cache, module=model)
    assert_equal(decode(ids[:, 4:], cache), model(ids).logits[:, 4:], rtol=1e-4, atol=1e-5)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.scale = len(x), torch.ones(()) / len(x)
        return x * self.scale


@each
def test_a_cache_and_its_length_are_put_back_together(look):
    look(model := Table(), torch.ones(4), module=model)
    assert_equal(model(torch.ones(4)), torch.full((4,), 0.25))


def test_auto_undoes_every_write():
    losses, calls = [], 0

    def step(x):
        nonlocal calls
        calls += 1
        losses.append(x.sum())

    hp.auto(step, torch.ones(4), mesh=2, hardware=H100)
    assert (losses, calls) == ([], 0)


@pytest.mark.parametrize("look", [hp.explain, hp.infer])
def test_a_tensor_that_was_collected_has_its_layout_and_refuses_to_meet_real_ones(look):
    kept, layout = [], hp.Layout(hp.Mesh((2,), ("x",)), (4,), hp.P("x"))
    look(lambda x: kept.extend([x.sin(), torch.ones(4)]), layout)
    assert hp.layout_of(kept[0]) == layout
    for x in kept:
        assert (2 * x.detach()).shape == (4,)
        for run in (x.add, functools.partial(look, x.add)):
            with pytest.raises(hp.ShardingError, match="has no data"):
                run(torch.ones(4))
