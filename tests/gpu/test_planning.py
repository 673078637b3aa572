"""Measuring the device, and choosing a plan for a model that is on it."""

import collections
import copy

import pytest

import hp
from tests.gpu import llama
from tests.gpu.device import DEVICE, KIND
from tests.gpu.oracle import assert_close


@pytest.mark.skipif(KIND == "cpu", reason="tests/planning covers the CPU")
def test_a_choice_for_the_measured_device_is_right(monkeypatch):
    if KIND == "fake":  # it computes on the CPU
        monkeypatch.setattr("hp.planning.measuring._LARGE", collections.defaultdict(lambda: (128, 128, 1 << 16)))
    model, (ids,) = copy.deepcopy(plain := llama.Llama().to(DEVICE)), llama.batches(1)
    step = lambda ids: model(ids).backward()
    hardware = hp.Hardware.measure(hp.Mesh((2,), ("x",), device=DEVICE, backend="simulated"))
    choice = hp.auto(step, ids, mesh=2, module=model, hardware=hardware)
    assert "device='cuda'" in str(choice)
    mesh = hp.Mesh(choice.shape, choice.axis_names, device=DEVICE, backend="simulated")
    hp.distribute_module(model, mesh, choice.plan, outputs=choice.outputs)
    hp.jit(hp.shard(mesh, choice.in_specs, choice.out_specs)(step))(ids), plain(ids).backward()
    assert_close([x.grad for x in model.parameters()], [x.grad for x in plain.parameters()])
