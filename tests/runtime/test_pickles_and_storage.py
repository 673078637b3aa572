"""`torch.save` and `torch.load`, and code that asks for a sharded tensor's memory."""

import ctypes
import io
import pathlib

import pytest
import safetensors.torch
import torch
from torch import nn

import hp
from hp import P, ShardingError
from hp.layout import portable
from tests.helpers import assert_equal, line, put, square
from tests.models.test_training import llama


def reloaded(item, **options):
    file = io.BytesIO()
    torch.save(item, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: put(x),
        lambda x: put(x, "x"),
        lambda x: put(x, "x")[1:],
        lambda x: put(x, "x")[3],
        lambda x: put(x, "x")[:0],
        lambda x: put(x, "x").sum(),
        lambda x: put(x.bfloat16(), "x").t(),
        lambda x: put(x, hp.Ragged("x", (0, 4, 0, 1))),
        lambda x: put(x, "x", hp.Interleaved("y", 3), mesh=square()),
        lambda x: put(x, "x", "y", mesh=square()).flatten(),
        lambda x: put(x, "x", "y", mesh=square()).amax(0),
        lambda x: put(x, "x", mesh=hp.Mesh((3,), ("x",), ranks=(2, 0, 1), rng="sharded")),
    ],
)
def test_torch_load_opens_a_saved_tensor(make):
    x = make(torch.randn(5, 6))
    back = reloaded(x)
    assert hp.layout_of(back) == hp.layout_of(x)
    assert_equal(back, hp.gather(x), rtol=0, atol=0)


def test_a_run_resumes_from_torch_save():
    def build():
        model = hp.distribute_module(nn.Linear(4, 6), line(), {"weight": P("x")})
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(4)).square().sum().backward()
        optimizer.step()

    first, second = build(), build()
    step(*first)
    first[0].weight.note = "kept"
    for target, saved in zip(second, reloaded([each.state_dict() for each in first], map_location="cpu")):
        target.load_state_dict(saved)
    step(*first), step(*second)
    assert_equal(dict(second[0].state_dict()), hp.gather(dict(first[0].state_dict())), rtol=0, atol=0)
    weight, tied = reloaded([first[0].weight] * 2)
    assert weight is tied and isinstance(weight, nn.Parameter) and weight.requires_grad and weight.note == "kept"


def test_a_pickle_from_the_first_release_still_loads():
    weight = torch.load(pathlib.Path(__file__).parent / "fixtures/pickled_by_0.1.pt", weights_only=False)["w"]
    assert isinstance(weight, nn.Parameter) and hp.layout_of(weight).spec == P("x", hp.Interleaved("y", 3))
    assert_equal(weight, torch.arange(30.0).view(5, 6))


def test_every_kind_of_object_from_the_first_release_still_loads():
    old = torch.load(pathlib.Path(__file__).parent / "fixtures/objects_by_0.1.pt", weights_only=False)
    assert len(old["names"]) > 40 and all(item is getattr(hp, name) for name, item in old["names"].items())
    for run in old["module"], old["jitted"]:
        assert_equal(run(torch.ones(4)), torch.arange(24.0).view(6, 4).sum(1))
    assert [c.kind for c in old["log"].collectives] == ["all_reduce"]
    assert "all_reduce" in repr(old["explanation"])
    with pytest.raises(hp.ShardingError, match="hp.explain again"):
        old["explanation"].seconds(hp.Hardware.named("h100"))
    assert old["rule"].plan(old["plan"].in_layouts, {}).out_layouts == old["plan"].out_layouts
    assert old["factors"] == hp.Factors("a b -> a") and old["dims"] == ("d-2", "d-1")


def test_real_ranks_pickle_only_whole_tensors(gloo):
    assert hp.layout_of(reloaded(put(torch.ones(4)))).mesh is line()
    with pytest.raises(ShardingError, match="hp.save, or hp.gather"):
        reloaded(put(torch.ones(4), "x"))


class Edited:
    """Pickles as `x` does, but for a change to the arguments."""

    def __init__(self, x, edit):
        self.make, self.args = x.__reduce_ex__(2)
        edit(*self.args)

    def __reduce__(self):
        return self.make, self.args


def test_a_whole_tensor_from_a_job_of_another_size_loads_plain():
    x = nn.Parameter(put(torch.arange(4.0)))
    back = reloaded(Edited(x, lambda saved, *_: saved["mesh"].update(backend="distributed")))
    assert type(back) is nn.Parameter and back.tolist() == x.tolist()


@pytest.mark.parametrize(
    "edit",
    [
        lambda saved, *_: saved.update(dtype=torch.int8),
        lambda saved, *_: saved.update(shape=(9,)),
        lambda saved, *_: saved.update(portable.describe(hp.Layout(line(), (9,), P("x")))),
        lambda saved, *_: saved.pop("dims"),
    ],
)
def test_a_pickle_whose_shards_do_not_fit_is_refused(edit):
    with pytest.raises(ShardingError, match="another copy"):
        reloaded(Edited(put(torch.ones(8), "x"), edit))


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize(
    "use",
    [
        lambda x, _: x.untyped_storage().data_ptr(),
        lambda x, _: x.storage().data_ptr(),
        lambda x, _: x.untyped_storage()[0],
        lambda x, _: bytes(x.untyped_storage()),
        lambda x, _: x.untyped_storage().clone(),
        lambda x, _: x.untyped_storage().resize_(0),
        lambda x, _: int(x.data_ptr()),
        lambda x, _: int(x.const_data_ptr()),
        lambda x, _: ctypes.c_void_p(int(x.data_ptr() + 4)),
        lambda x, _: torch.from_dlpack(x),
        lambda x, _: x.share_memory_(),
        lambda x, folder: torch.save(x.untyped_storage(), folder / "x.pt"),
        lambda x, folder: safetensors.torch.save_file({"x": x}, folder / "x.safetensors"),
        lambda x, folder: safetensors.torch.save({"x": x}),
        lambda x, folder: hp.distribute_module(llama(), line(), {}).save_pretrained(folder),
        lambda x, folder: hp.distribute_module(llama().model, line(), {}).save_pretrained(folder),
    ],
)
def test_code_that_wants_raw_memory_is_told_what_to_use(use, tmp_path):
    with hp.record() as log, pytest.raises(ShardingError, match="hp.save.*hp.gather"):
        use(put(torch.ones(8), "x"), tmp_path)
    assert not log.collectives


def test_addresses_tell_ties_as_plain_ones_do():
    def facts(x, y):
        tensors = [x, x.detach(), x.data, nn.Parameter(x), x.t(), x[0], x[2], x[:, 1], x.view(-1), x.clone(), y]
        addresses = [t.data_ptr() for t in tensors]
        return (
            [[a == b for a in addresses] for b in addresses],
            len(set(addresses)),
            [a % 16 for a in addresses],
            addresses[6] - addresses[0],
            addresses[0] < addresses[0] + 4 == addresses[7],
            x.untyped_storage().nbytes(),
        )

    x, y = torch.ones(5, 3), torch.ones(5, 3)
    assert facts(put(x, None, "x"), put(y, "x")) == facts(put(x, "x"), put(y)) == facts(x, y)
