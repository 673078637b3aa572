"""Plain tensors and generators that differ between ranks, however they get in. Every rank must raise."""

import copy
import os
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import hp
from hp import P, ShardingError
from hp.errors import EagerWarning
from hp.runtime.agreement import agree, ledger
from hp.runtime.backends.board import Board
from tests.helpers import assert_equal, line, put, square


def rank():
    return torch.distributed.get_rank()


def own(*shape):
    """A tensor that differs on the last rank only."""
    put(torch.ones(1))  # starts the job
    return torch.arange(torch.Size(shape).numel()).view(shape) / 10 + (rank() == 3)


def refused(subject="plain"):
    return pytest.raises(ShardingError, match=rf"{subject}.*differs between ranks \(.*test_agreement.py:\d+\).*rank 3")


def model_on(mesh, sharded=True):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    return hp.distribute_module(model, mesh, hp.fsdp(model, "x") if sharded else {})


@pytest.mark.parametrize("how", ["call", "forward", "jit", "two axes"])
def test_each_ranks_own_batch_is_refused_and_the_error_names_the_remedy(gloo, how):
    model = model_on(square() if how == "two axes" else line())
    run = {"forward": model.forward, "jit": hp.jit(model)}.get(how, model)
    with refused() as error:
        run(own(6, 4)).sum().item()
    assert "mesh.part" in str(error.value) and "hp.from_parts" in str(error.value)


def test_batches_of_different_lengths_are_refused_before_they_are_sent(gloo):
    model = model_on(line())
    with pytest.raises(ShardingError, match=r"shape \(6, 4\).*rank 3.*shape \(5, 4\)"):
        model(torch.ones(6 - (rank() == 3), 4)).sum().item()


def test_ranks_may_come_to_the_same_op_from_different_lines(gloo):
    x, mine = put(torch.ones(8), "x"), own(8)
    with refused():
        if rank() == 3:
            (x * mine).sum()
        else:
            (x * mine).sum()


@pytest.mark.parametrize("gathers", [False, True])
def test_labels_that_differ_are_refused(gloo, gathers):
    logits = model_on(line())(put(torch.randn(8, 4), "x"))
    with refused():
        F.cross_entropy(hp.gather(logits) if gathers else logits, own(8).long()).backward()


@pytest.mark.parametrize("differentiate", ["backward", "grad"])
def test_where_nothing_is_sent_the_gradient_finds_the_difference(gloo, differentiate):
    model = model_on(line(), sharded=False)
    loss = model(own(6, 4)).sum()
    with refused():
        loss.backward() if differentiate == "backward" else torch.autograd.grad(loss, list(model.parameters()))


def test_a_layer_that_is_added_later_under_another_seed_is_refused(gloo):
    model, x = model_on(line()), put(torch.randn(8, 4), "x")
    torch.manual_seed(rank() == 3)
    model.append(torch.nn.Linear(4, 2))
    with refused():
        model(x).sum().backward()


@pytest.mark.parametrize("how", ["data", "copy", "accumulator", "later call of shard", "distribute under jit"])
def test_other_ways_in(gloo, how):
    x, mine = put(torch.ones(8), "x"), own(8)
    fn = hp.shard(line(), P("x"), None)(torch.sin)
    fn(torch.ones(8))
    with refused():
        if how == "data":
            x.data = mine
        elif how == "copy":
            x.copy_(mine)
        elif how == "accumulator":
            mine += x
        else:
            x = fn(mine) if how == "later call of shard" else hp.jit(lambda: put(mine, "x"))()
        x.sum()


@pytest.mark.parametrize("source", ["captured", "constant", "number", "draw", "later call"])
def test_a_replay_checks_all_that_its_plain_tensors_are_made_from(gloo, source):
    x, mine = put(torch.ones(8), "x"), own(8)
    other, odd = torch.ones(8), float(rank() == 3)
    make = {
        "captured": lambda: mine.exp(),
        "constant": lambda: torch.tensor([odd] * 8),
        "number": lambda: other * odd,
        "draw": lambda: torch.rand(8),
        "later call": lambda: other + 1,
    }[source]
    fn = hp.jit(lambda x: (x * make()).sum())
    if source == "later call":
        assert fn(x).item() == 16
        other += odd
    torch.manual_seed(rank() == 3)
    with refused("generator" if source == "draw" else "plain"):
        fn(x)


@pytest.mark.parametrize("stage", [False, True])
def test_what_never_meets_a_sharded_tensor_may_differ(gloo, stage):
    x, mine, total = put(torch.ones(8), "x"), own(8), own(1)

    def fn(x):
        (buffer := mine.clone()).copy_(x)
        total.add_(x.sum())
        return (x * buffer).sum(), mine + torch.rand(8)

    torch.manual_seed(rank())
    assert (hp.jit(fn) if stage else fn)(x)[0].item() == 8
    assert_equal((x.sum(), total), (torch.tensor(8.0), own(1) + 8))


def test_what_one_rank_alone_does_costs_one_short_wait(gloo):
    x, waits = put(torch.ones(8), "x"), []
    meet = Board.meet
    with mock.patch.object(Board, "meet", lambda *args: waits.append(args) or meet(*args)):
        for step in range(5):
            total = x.sum()
            if line().is_main:
                assert (total * torch.tensor(step)).item() == 8 * step
        assert x.sum().item() == 8
    assert len(waits) == line().is_main


def test_a_rank_that_comes_too_late_for_the_wait_still_raises_with_the_others(gloo):
    x, mine = put(torch.ones(8), "x"), own(8)
    time.sleep(0.5 * (rank() == 3))
    with mock.patch.object(ledger, "BEFORE_A_COLLECTIVE", 0.01), refused():
        (x * mine).sum()


def test_checks_grow_rare_unless_hp_check_is_set(gloo):
    x, posts, post = put(torch.ones(8), "x"), [], Board.post

    def steps(count):
        for _ in range(count):
            (x * torch.ones(8)).sum()
            yield len(posts)

    with mock.patch.object(Board, "post", lambda *args: posts.append(args) or post(*args)):
        counts = []
        for count in steps(410):
            counts.append(count)
            os.environ["HP_CHECK"] = str(int(400 <= len(counts) < 410))
    assert counts[15] == 16 and 1 <= counts[399] - counts[299] <= 2 and counts[409] - counts[399] == 10


@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize("axes", ["line", "square"])
def test_generators_that_drift_apart_are_reported_by_the_next_collective(gloo, stage, axes):
    x = put(torch.ones(8), "x", mesh=line() if axes == "line" else square())
    drop = hp.jit(F.dropout) if stage else F.dropout
    done = 0
    with refused("generator"):
        for done in range(30):
            torch.rand(int(done == 22 and rank() == 3))
            drop(x).sum()
    assert done == 22


def test_a_draw_that_seeds_itself_ignores_drift(gloo):
    def fn(x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            return F.dropout(x).sum()

    x = put(torch.ones(8), "x")
    torch.manual_seed(rank())
    assert_equal((fn(x), hp.jit(fn)(x)), (fn(torch.ones(8)),) * 2)


@pytest.mark.parametrize("effect", ["stores a tensor", "counts", "sets up once"])
def test_ranks_replay_together_or_run_eagerly_together(gloo, effect):
    plain = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    model, seen, x = hp.distribute_module(copy.deepcopy(plain), line(), {}), {}, torch.randn(8, 4)
    is_main = line().is_main

    @hp.jit
    def loss(x):
        out = model(x).sum()
        if is_main:
            seen["last"] = {"stores a tensor": out, "counts": len(seen) and 1, "sets up once": 0}[effect]
            if effect == "counts":
                seen["calls"] = seen.get("calls", 0) + 1
        return out

    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(4):
            loss(put(x, "x")).backward()
            plain(x).sum().backward()
    assert_equal([w.grad for w in model.parameters()], [w.grad for w in plain.parameters()])
    assert any(warning.category is EagerWarning for warning in caught) == (effect != "sets up once")
    assert seen.get("calls") == (4 if is_main and effect == "counts" else None)


def test_one_rank_may_write_while_the_others_go_on_replaying(gloo):
    x, log = put(torch.ones(8), "x"), {"on": False, "calls": 0}

    @hp.jit
    def totals(x):
        log["calls"] += log["on"]
        return x.sum() + (2 * x).sum()

    totals(x)
    log["on"] = line().is_main
    with mock.patch.object(ledger, "WITHOUT_ONE", 0.1):
        assert [totals(x).item() for _ in range(3)] == [24] * 3
    assert log["calls"] == 3 * line().is_main


def test_a_loader_threads_collectives_keep_apart_from_the_main_threads(gloo):
    x, batches = put(torch.arange(8.0), "x"), []

    def load():
        for step in range(20):
            time.sleep(0.001 * ((step + rank()) % 3))
            batches.append(hp.gather(put(torch.full((6,), step), "x")).sum().item())

    (loader := threading.Thread(target=load)).start()
    totals = [(x * step).sum().item() for step in range(60)]
    loader.join()
    assert totals == [28 * step for step in range(60)] and batches == [6 * step for step in range(20)]
    assert not agree.ledger().notes


@pytest.mark.parametrize("change", ["load", "load into split", "init", "data", "eval", "load under jit"])
def test_a_module_that_one_rank_alone_has_changed_is_refused(gloo, change):
    model, x = model_on(line(), sharded=change == "load into split"), put(torch.randn(8, 4), "x")
    run, other = hp.jit(model) if change == "load under jit" else model, torch.nn.Linear(4, 8)
    run(x).sum()
    if rank() == 3:
        if change.startswith("load"):
            model[0].load_state_dict(other.state_dict())
        elif change == "init":
            torch.nn.init.zeros_(model[0].bias)
        elif change == "data":
            model[0].weight.data = other.weight.data
        else:
            model.eval()
    with refused("the state of this Sequential"):
        run(x).sum()


def test_one_rank_alone_may_swap_weights_in_and_out(gloo):
    model, x = model_on(line(), sharded=False), put(torch.randn(8, 4), "x")
    before = model(x).sum().item()
    if rank() == 3:
        kept = copy.deepcopy(model.state_dict())
        torch.nn.init.zeros_(model[0].weight)
        model.load_state_dict(kept)
    assert model(x).sum().item() == before
