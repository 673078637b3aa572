"""jit and Python's state. A call gives what an eager one gives, and warns once if it is one."""

import collections
import contextlib
import contextvars
import cProfile
import ctypes
import dataclasses
import functools
import importlib
import itertools
import logging
import multiprocessing
import operator
import os
import random
import sys
import sysconfig
import threading
import time
import types
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

import hp
from hp import ShardingError
from hp.errors import EagerWarning
from tests.helpers import OLD_TORCH, assert_equal, put

SCALE = 1.0


def outcomes(story):
    """What `story(jit, x)` gives on a plain tensor without jit, what it gives sharded and jitted, and the warnings."""
    found = []
    for stage, place in [(lambda fn: fn, lambda x: x), (hp.jit, lambda x: put(x, "x"))]:
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        with warnings.catch_warnings(record=True, action="always") as caught:
            found.append(story(stage, place(torch.arange(1.0, 5.0))))
    assert_equal(found[1], found[0])
    return [str(warning.message) for warning in caught if warning.category is EagerWarning]


def thrice(fn, *args):
    return [fn(*args) for _ in range(3)]


# State that the function only reads. Each of these gives the function, and a change to what it reads.


def a_hooks_closure():
    model, knob = nn.Sequential(nn.Identity()), {"scale": 1.0}
    model[0].register_forward_hook(lambda module, args, out: out * knob["scale"])
    return model, lambda stack: knob.update(scale=3.0)


def a_new_global_hook():
    hook = lambda module, args, out: out * 2
    return nn.Tanh(), lambda stack: stack.enter_context(nn.modules.module.register_module_forward_hook(hook))


def a_global_of_a_helper():
    helper = lambda: SCALE
    return lambda x: x * helper(), lambda stack: stack.enter_context(mock.patch.dict(globals(), SCALE=2.0))


def a_deep_attribute():
    leaf = top = types.SimpleNamespace(inner=None, n=1)
    for _ in range(20):
        top = types.SimpleNamespace(inner=top)

    def fn(x):
        node = top
        while node.inner:
            node = node.inner
        return x * node.n

    return fn, lambda stack: setattr(leaf, "n", 2)


def a_computed_name():
    config, which = types.SimpleNamespace(rate_0=1.0), 0
    return lambda x: x * getattr(config, f"rate_{which}"), lambda stack: setattr(config, "rate_0", 2.0)


def a_new_attribute():
    config = types.SimpleNamespace()
    return lambda x: x * getattr(config, "boost", 1), lambda stack: setattr(config, "boost", 2)


def a_long_list():
    table = [1.0] * 50_000
    return lambda x: x * table[40_000], lambda stack: table.__setitem__(40_000, 2.0)


def a_tensors_attribute():
    w = torch.ones(4)
    w.scale = 1.0
    return lambda x: x * w * w.scale, lambda stack: setattr(w, "scale", 2.0)


def a_shape_alone():
    w = torch.ones(2)
    return lambda x: x * len(w), lambda stack: w.resize_(3)


def the_environment():
    fn = lambda x: x * float(os.getenv("HP_TEST_SCALE", "1"))
    return fn, lambda stack: stack.enter_context(mock.patch.dict(os.environ, HP_TEST_SCALE="2"))


def a_patched_function_of_torchs():
    return nn.SiLU(), lambda stack: stack.enter_context(mock.patch.object(F, "silu", lambda x, inplace: -x))


def a_switch_of_torchs():
    fn = lambda x: x + torch.are_deterministic_algorithms_enabled()

    def change(stack):
        torch.use_deterministic_algorithms(True)
        stack.callback(torch.use_deterministic_algorithms, False)

    return fn, change


def a_context_variable():
    scale = contextvars.ContextVar("scale", default=1.0)
    return lambda x: x * scale.get(), lambda stack: scale.set(2.0)


def a_property_and_a_partial():
    class Schedule:
        base = 1.0
        rate = property(lambda self: self.base / 2)

    fn = functools.partial(lambda schedule, x: x * schedule.rate, Schedule())
    return fn, lambda stack: setattr(Schedule, "base", 3.0)


def a_key_that_it_also_sets():
    config = {"rate": 1.0, "eps": 0.0}
    return lambda x: x * config["rate"] + config.setdefault("eps", 0.0), lambda stack: config.update(rate=0.5)


def a_tensor_whose_method_is_named_like_a_sets():
    bias = torch.ones(4)

    def change(stack):
        nonlocal bias
        bias = torch.zeros(4)

    return lambda x: bias.add(x), change


def a_dotted_path(read=lambda config: functools.reduce(getattr, "loss.weight".split("."), config)):
    config = types.SimpleNamespace(loss=types.SimpleNamespace(weight=1.0))
    return lambda x: x * read(config), lambda stack: setattr(config.loss, "weight", 2.0)


def an_attrgetter():
    return a_dotted_path(lambda config: operator.attrgetter("loss.weight")(config))


def a_match_statement():
    def read(config):
        match config:
            case types.SimpleNamespace(loss=types.SimpleNamespace(weight=found)):
                return found

    return a_dotted_path(read)


def a_new_class():
    layer = nn.Tanh()
    return layer, lambda stack: setattr(layer, "__class__", nn.Sigmoid)


def a_new_table_of_attributes():
    class Config:
        pass

    (config := Config()).rate = 1.0
    return lambda x: x * config.rate, lambda stack: setattr(config, "__dict__", {"rate": 2.0})


def a_loggers_level():
    logger = logging.Logger("levels", logging.INFO)
    return lambda x: x + (logger.getEffectiveLevel() == logging.DEBUG), lambda stack: logger.setLevel(logging.DEBUG)


def a_branch_that_would_draw():
    draws = [False, 1.0]
    return lambda x: x * (np.random.rand() if draws[0] else draws[1]), lambda stack: draws.__setitem__(1, 2.0)


READS = [a_dotted_path, an_attrgetter, a_match_statement, a_new_class, a_new_table_of_attributes, a_loggers_level]
READS += [a_branch_that_would_draw, a_tensor_whose_method_is_named_like_a_sets]
READS += [a_hooks_closure, a_new_global_hook, a_global_of_a_helper, a_deep_attribute, a_computed_name, a_new_attribute]
READS += [a_long_list, a_tensors_attribute, a_shape_alone, the_environment, a_patched_function_of_torchs]
READS += [a_switch_of_torchs, a_context_variable, a_property_and_a_partial, a_key_that_it_also_sets]


@pytest.mark.parametrize("make", READS)
def test_a_change_to_what_the_function_read_means_one_new_trace(make):
    (fn, change), traces, plain = make(), [], torch.arange(1.0, 5.0)
    staged = hp.jit(lambda x: traces.append(1) or fn(x))
    before = fn(plain)
    assert_equal(thrice(staged, put(plain, "x")), [before] * 3)
    with contextlib.ExitStack() as stack:
        change(stack)
        assert not torch.equal(after := fn(plain), before)
        assert_equal(thrice(staged, put(plain, "x")), [after] * 3)
    assert len(traces) == 2


# What no replay could repeat. Each of these gives the results of several calls, and the state afterwards.


def a_counter(jit, x):
    state = types.SimpleNamespace(steps=0)

    def fn(x):
        state.steps += 1
        return x / state.steps

    return thrice(jit(fn), x), state.steps


def a_counter_that_is_never_read(jit, x):
    counts = collections.Counter()
    return thrice(jit(lambda x: counts.update(["call"]) or x + 1), x), counts["call"]


def a_nonlocal(jit, x):
    total = 0

    def fn(x):
        nonlocal total
        total += 2
        return x * total

    return thrice(jit(fn), x), total


def a_stored_tensor(jit, x):
    history = []
    fn = jit(lambda x: history.append(x + 1) or x * 2)
    return [fn(x * n) for n in range(3)], history


def a_hook_that_stores(jit, x):
    model, seen = nn.Sequential(nn.ReLU()), {}
    model[0].register_forward_hook(lambda module, args, out: seen.update(out=out))
    fn = jit(model)
    return [(fn(x * n), seen["out"]) for n in range(3)]


def pythons_random(jit, x):
    return thrice(jit(lambda x: x * random.random()), x)


def numpys_random(jit, x):
    return thrice(jit(lambda x: x * np.random.beta(0.4, 0.4)), x)


def a_numpy_generator(jit, x):
    generator = np.random.default_rng(0)
    return thrice(jit(lambda x: x * generator.random()), x)


def an_iterator(jit, x):
    steps = itertools.count()
    return thrice(jit(lambda x: x * next(steps)), x)


def the_clock(jit, x):
    fn = jit(lambda x: (x, time.perf_counter()))
    return len({now for _, now in thrice(fn, x)})


def a_list_of_tensors(jit, x):
    rate = torch.tensor(1.0)
    fn = jit(lambda x: x * torch.tensor([rate] * 4))
    return [(fn(x), rate.add_(1))[0] for _ in range(3)]


def an_array_of_a_tensor(jit, x):
    weights = torch.ones(3)
    fn = jit(lambda x: x * float(np.asarray(weights).sum()))
    return [(fn(x), weights.add_(1))[0] for _ in range(3)]


def a_write_to_an_array(jit, x):
    array = np.zeros(4, np.float32)
    return thrice(jit(lambda x: x + torch.from_numpy(array).add_(1)), x), array.tolist()


def a_write_to_an_argument(jit, x):
    fn, batch = jit(lambda batch: batch.update(y=batch["x"] * 2)), {"x": x}
    return thrice(fn, batch), batch


def a_generator_of_its_own(jit, x):
    generator = torch.Generator().manual_seed(1)
    return thrice(jit(lambda x: x + torch.rand(4, generator=generator)), x)


def a_saved_generator_state(jit, x):
    return thrice(jit(lambda x: (torch.rand_like(x), torch.get_rng_state())), x)


def a_caught_error(jit, x):
    def fn(x):
        try:
            return x * x.sum().item()
        except Exception:
            return x

    return thrice(jit(fn), x)


def a_hook_on_a_weight(jit, x):
    w = torch.ones(4, requires_grad=True)
    fn = jit(lambda x: (w.register_hook(lambda grad: grad * 2), (x * w).sum())[1])
    return [(fn(x).backward(), w.grad.clone()) for _ in range(3)]


def a_backward_that_stores(jit, x):
    w, grads = torch.ones(4, requires_grad=True), []

    def fn(x):
        (y := x * w).register_hook(grads.append)
        return y.square().sum()

    staged = jit(fn)
    return [staged(x * n).backward() for n in range(3)], grads


def a_differentiable_write_to_a_buffer(jit, x):
    w, total = torch.ones(4, requires_grad=True), torch.zeros_like(x)
    jit(lambda x: total.add_(x * w).sum())(x)
    return total, torch.autograd.grad(total.sum(), w)


def a_question_of_identity(jit, x):
    fn = jit(lambda y: y * 2 if y is x else y)
    return fn(x + 1), fn(x), fn(x + 1)


def a_thread(jit, x):
    scale = torch.ones(())

    def fn(x):
        found = []
        (worker := threading.Thread(target=lambda: found.append(scale.item()))).start()
        worker.join()
        return x * found[0]

    staged = jit(fn)
    return [(staged(x), scale.add_(1))[0] for _ in range(3)]


def spectral_norm_by_hook(jit, x):
    layer = nn.utils.spectral_norm(nn.Linear(4, 3))
    return thrice(jit(layer), x), layer.weight_u


def a_branch_by_cond(jit, x):
    fn = jit(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    return fn(x), fn(-x)


def plain_results_that_feed_each_other(jit, x):
    w = torch.ones(4, requires_grad=True)
    y, loss = jit(lambda w: (y := w * 2, y.square().sum()))(w)
    return torch.autograd.grad(loss + y.sum(), y)


def a_counter_in_an_installed_package(jit, x):
    package = types.ModuleType("schedules")
    package.__file__ = os.path.join(sysconfig.get_path("purelib"), "schedules.py")
    source = "steps = 0\ndef rate():\n    global steps\n    steps += 1\n    return 1 / steps"
    exec(compile(source, package.__file__, "exec"), vars(package))
    rate = package.rate
    with mock.patch.dict(sys.modules, schedules=package):
        return thrice(jit(lambda x: x * rate()), x)


def memory_outside_python(jit, x):
    rate = ctypes.c_float(1)
    fn = jit(lambda x: x * rate.value)
    return fn(x), setattr(rate, "value", 2), fn(x)


def a_list_that_is_also_an_argument(jit, x):
    seen = []
    return thrice(jit(lambda x, given: seen.append(1) or x * len(given)), x, seen)


def a_first_call_under_a_checkpoint(jit, x):
    w, holder = torch.ones(4, requires_grad=True), types.SimpleNamespace(table=None)

    def block(x):
        holder.table = torch.arange(4.0).cos() if holder.table is None else holder.table
        return ((x * w).sin() * holder.table).tanh()

    fn = jit(block)
    return thrice(lambda: torch.autograd.grad(checkpoint(fn, x, use_reentrant=False).sum(), w))


def memory_shared_with_other_processes(jit, x):
    rate = multiprocessing.Value("d", 1)
    fn = jit(lambda x: x * rate.value)
    return fn(x), setattr(rate, "value", 2), fn(x)


def a_draw_that_is_called_from_c(jit, x):
    draw = functools.partial(random.random)
    return thrice(jit(lambda x: x * draw()), x)


def a_tensor_as_text(jit, x):
    return "4." in jit(lambda x: str(x + 0))(x)


EAGER = {
    memory_shared_with_other_processes: "outside Python",
    a_draw_that_is_called_from_c: "changes 'draw'",
    a_tensor_as_text: "into text",
    memory_outside_python: "outside Python",
    a_list_that_is_also_an_argument: "also an argument",
    a_first_call_under_a_checkpoint: "stores a tensor in 'table'",
    a_counter_in_an_installed_package: "schedules.py:4 changes 'steps'",
    a_counter: "changes 'steps'",
    a_counter_that_is_never_read: "changes 'counts'",
    a_nonlocal: "changes 'total'",
    a_stored_tensor: "stores a tensor in 'history'",
    a_hook_that_stores: "stores a tensor in 'seen'",
    pythons_random: "calls Random.random",
    numpys_random: "changes 'beta'",
    a_numpy_generator: "changes",
    an_iterator: "iterator 'steps'",
    the_clock: "calls perf_counter",
    a_list_of_tensors: "list of tensors",
    an_array_of_a_tensor: "__array__",
    a_write_to_an_array: "NumPy array",
    a_write_to_an_argument: "changes a container",
    a_generator_of_its_own: "generator of its own",
    a_saved_generator_state: "generator's state",
    a_caught_error: "catches the error",
    a_hook_on_a_weight: "register_hook",
    a_backward_that_stores: "stores a tensor in 'grads'",
    a_differentiable_write_to_a_buffer: "writes differentiably",
    a_question_of_identity: "whether an argument is",
    a_thread: "another thread",
    spectral_norm_by_hook: "stores a tensor in 'weight'",
    plain_results_that_feed_each_other: "computed from it",
} | ({} if OLD_TORCH else {a_branch_by_cond: "torch.cond"})


@pytest.mark.parametrize("story", EAGER)
def test_what_no_replay_could_repeat_runs_eagerly_with_one_warning(story):
    (message,) = outcomes(story)
    assert EAGER[story] in message
    assert "test_jit_state.py:" in message or story in (spectral_norm_by_hook, a_counter_in_an_installed_package)


# What is replayed all the same.


def a_dataclass_with_more_attributes(jit, x):
    @dataclasses.dataclass
    class Batch:
        ids: torch.Tensor

        def __post_init__(self):
            self.mask = self.ids > 2

    fn = jit(lambda batch: batch.ids * batch.mask)
    return [fn(Batch(x + n)) for n in range(3)]


def an_argument_with_attributes(jit, x):
    fn = jit(lambda x: x * x.scale + x.shift)
    return [(vars(y := x + 1).update(scale=n // 2, shift=x * n), fn(y)) for n in range(4)]


def arguments_that_are_equal_but_differ(jit, x):
    class Named:
        __eq__, __hash__ = lambda a, b: True, lambda a: 0

        def __init__(self, scale):
            self.scale = scale

    fn = jit(lambda x, named: x * named.scale)
    return [fn(x, Named(n)) for n in (1, 2, 1)]


def a_parameter_as_an_argument(jit, x):
    fn = jit(lambda x: x * (2 if isinstance(x, nn.Parameter) else 1))
    return fn(nn.Parameter(x, requires_grad=False)), fn(x)


def a_default_device(jit, x):
    fn = jit(lambda x: x + torch.ones(1).is_meta)
    first = fn(x)
    with torch.device("meta"):
        second = fn(x)
    return first, second


def results_that_the_caller_changes(jit, x):
    fn = jit(lambda x: (x + 1, set(), types.SimpleNamespace(seen=[]), np.zeros(2)))
    for _ in range(3):
        _, tags, holder, array = fn(x)
        sizes = len(tags), len(holder.seen), array.sum().item()
        tags.add(1), holder.seen.append(1), array.fill(1)
    return sizes


def a_result_that_existed_before(jit, x):
    holder = types.SimpleNamespace(w=torch.ones(4))
    return [result is holder for _, result in thrice(jit(lambda x: (x * holder.w, holder)), x)]


def a_first_call_that_sets_up(jit, x):
    holder = types.SimpleNamespace(width=None)

    def fn(x):
        holder.width = holder.width or len(x)
        return x * holder.width

    return thrice(jit(fn), x), holder.width


def a_backward_that_reads_later(jit, x):
    w, strength = torch.ones(4, requires_grad=True), [1.0]

    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -strength[0] * grad)

    fn, found = jit(lambda x: Reverse.apply(x * w).sum()), []
    for new in (1.0, 2.0, 3.0):
        loss, strength[0] = fn(x), new
        found += torch.autograd.grad(loss, w)
    return found


def float32_inside_autocast(jit, x):
    w = torch.ones(4, 2, requires_grad=True)

    def fn(x):
        with torch.autocast("cpu", enabled=False):
            return (x[None] @ w).sum() * 2.0**-30

    with torch.autocast("cpu", torch.float16):
        loss = jit(fn)(x)
    return torch.autograd.grad(loss, w)[0] * 2.0**30


def a_backward_under_autocast(jit, x):
    w, fn = torch.full((4, 2), 1.001, requires_grad=True), jit(lambda x, w: ((x[None] + 0.001) @ w).sum())
    losses = fn(x, w), fn(x, w)
    with torch.autocast("cpu"):
        inside = torch.autograd.grad(losses[0], w)
    return inside, torch.autograd.grad(losses[1], w)


def a_write_between_two_backwards_of_batch_norm(jit, x):
    norm, w = nn.BatchNorm1d(1), torch.ones(1, requires_grad=True)
    fn = jit(lambda x: (norm(x[:, None] * w).sin().sum(), (x * w).sum()))
    return [torch.autograd.grad(fn(x)[k], w) for k in (1, 0)]


def distributions_of_sharded_parameters(jit, x):
    def fn(x):
        normal, choice = (
            distributions.Normal(x, x.exp(), validate_args=True),
            distributions.Categorical(logits=x[:, None] * x),
        )
        return normal.log_prob(normal.rsample()), choice.entropy()

    return thrice(jit(fn), x)


def a_modules_own_parameters_as_arguments(jit, x):
    layer = nn.Linear(4, 2)
    fn = jit(lambda weights, x: torch.func.functional_call(layer, weights, x) if "bias" in weights else x)
    return thrice(fn, dict(layer.named_parameters()), x)


def a_class_variable_of_an_argument(jit, x):
    Batch = dataclasses.make_dataclass("Batch", ["x"], namespace={"scale": 1.0, "__module__": __name__})
    fn = jit(lambda batch: batch.x * batch.scale)
    return fn(Batch(x)), setattr(Batch, "scale", 2.0), fn(Batch(x))


def a_computed_name_in_a_library(jit, x):
    trainer = types.SimpleNamespace(activation="gelu", batches=iter(()))
    return thrice(jit(lambda x: getattr(F, trainer.activation)(x)), x)


def a_checkpoint_around_it(jit, x):
    w = torch.ones(4, requires_grad=True)
    fn = jit(lambda x: (x * w).sin().tanh())
    return thrice(lambda: torch.autograd.grad(checkpoint(fn, x, use_reentrant=False).sum(), w))


REPLAYED = [a_class_variable_of_an_argument, a_computed_name_in_a_library, a_checkpoint_around_it]
REPLAYED += [a_modules_own_parameters_as_arguments]
REPLAYED += [a_dataclass_with_more_attributes, an_argument_with_attributes, arguments_that_are_equal_but_differ]
REPLAYED += [a_parameter_as_an_argument, a_default_device, results_that_the_caller_changes]
REPLAYED += [a_result_that_existed_before, a_first_call_that_sets_up, a_backward_that_reads_later]
REPLAYED += [float32_inside_autocast, a_backward_under_autocast, a_write_between_two_backwards_of_batch_norm]
REPLAYED += [distributions_of_sharded_parameters]


@pytest.mark.parametrize("story", REPLAYED)
def test_what_a_replay_can_repeat_is_replayed(story):
    assert outcomes(story) == []


def test_calls_whose_results_are_unused_happen_while_tracing_only(capsys):
    calls, steps, ready = [], itertools.count(), threading.Event()

    def fn(x):
        print("tracing")
        calls.append(1)
        next(steps)
        logging.getLogger(__name__).warning("tracing")
        ready.set()
        return x * 2

    assert_equal(thrice(hp.jit(fn), put(torch.ones(4), "x")), [torch.full((4,), 2.0)] * 3)
    assert (capsys.readouterr().out, calls, next(steps)) == ("tracing\n", [1], 1)


def test_a_cache_that_a_first_call_fills_is_replayed_from_the_second():
    table, calls = functools.cache(lambda n: torch.arange(n)), []
    fn = hp.jit(lambda x: calls.append(1) or x + table(len(x)))
    with pytest.warns(EagerWarning, match="stores a tensor"):
        assert_equal([fn(put(torch.ones(4), "x")) for _ in range(5)], [torch.arange(1.0, 5.0)] * 5)
    assert len(calls) == 2 and type(table(4)) is torch.Tensor


def test_a_function_that_runs_eagerly_is_rarely_traced_again():
    traced = []
    fn = hp.jit(lambda x: (traced.append(1), x * random.random()))
    with mock.patch(
        "hp.transforms.jit.jitted.prepare", wraps=sys.modules["hp.transforms.jit.jitted"].prepare
    ) as staged:
        with pytest.warns(EagerWarning):
            for length in [4] * 20 + list(range(5, 45)):
                fn(torch.ones(length))
    assert len(traced) == 60 and staged.call_count < 15


def test_the_program_says_why_there_is_none_and_changes_nothing():
    state, x = types.SimpleNamespace(steps=0), put(torch.ones(4), "x")
    counting = hp.jit(lambda x: setattr(state, "steps", state.steps + 1) or x)
    assert "runs eagerly" in (text := str(counting.program(x))) and "changes 'steps'" in text and state.steps == 0
    assert "Random.random" in str(hp.jit(lambda x: x * random.random()).program(x))


def test_torch_func_warns_that_it_runs_eagerly():
    with pytest.warns(EagerWarning, match=r"test_jit_state.py:\d+ calls it under torch.func"):
        assert_equal(torch.func.grad(hp.jit(torch.sum))(put(torch.ones(4), "x")), torch.ones(4))


def test_a_distribution_checks_its_arguments_at_each_replay():
    fn, x = hp.jit(lambda x: distributions.Normal(0.0, x, validate_args=True).entropy()), put(torch.ones(4), "x")
    fn(x)
    with pytest.raises(ValueError, match=r"support.*test_jit_state.py"):
        fn(-x)


@pytest.mark.parametrize("ask", ["hook", "retain_grad", "grad"])
def test_a_gradient_that_passes_between_two_results_is_refused_and_not_lost(ask):
    w = put(torch.ones(4, requires_grad=True), "x")
    fn = hp.jit(lambda w: (y := w * 2, y.square().sum()))

    def gradient_at_y(from_loss):
        (y, loss), seen = fn(w), []
        end = y.sum() + loss if from_loss else y.sum()
        if ask == "grad":
            return torch.autograd.grad(end, y)[0]
        y.register_hook(seen.append) if ask == "hook" else y.retain_grad()
        end.backward()
        return seen[0] if ask == "hook" else y.grad

    assert_equal(gradient_at_y(False), torch.ones(4))
    with pytest.raises(ShardingError, match=r"test_jit_state.py:\d+ asks for the gradient"):
        gradient_at_y(True)


def test_an_unused_draw_still_moves_the_generator_when_compiled():
    def fn(x):
        F.dropout(x, 0.3), torch.randn_like(x)
        return x * 2

    after = lambda fn, x: (torch.manual_seed(0), fn(x), torch.rand(2))[2]
    assert_equal(after(hp.jit(fn, compile=True), put(torch.ones(4), "x")), after(fn, torch.ones(4)))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interrupt_during_a_trace_leaves_nothing_changed(error):
    w, state, x = put(torch.ones(4), "x"), {"steps": 0, "fail": True}, put(torch.ones(4, requires_grad=True), "x")
    earlier, generator = (x * w).sum(), torch.get_rng_state()

    @hp.jit
    def fn(x):
        if torch.compiler.is_compiling():
            state["steps"] += 1
            torch.manual_seed(5)
            w.add_(torch.rand(4))
        raise error

    with pytest.raises(error):
        fn(x)
    earlier.backward()
    assert state["steps"] == 0 and w.tolist() == [1.0] * 4 and torch.equal(torch.get_rng_state(), generator)
    assert sys.getprofile() is None and not torch.compiler.is_compiling()


def test_a_profiler_goes_on_after_a_trace():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        hp.jit(torch.sin)(put(torch.ones(4), "x"))
        afterwards()
    assert any(entry.code is afterwards.__code__ for entry in profile.getstats())


def test_a_loader_thread_neither_joins_a_trace_nor_freezes_its_mask():
    go, done, batches, traces = threading.Event(), threading.Event(), [], []
    w = put(torch.ones(64), "x")

    def load():
        go.wait()
        batches.append((hp.gather(put(torch.rand(4), "x") * 0 + w.sum()), bool(torch.compiler.is_compiling())))
        done.set()

    @hp.jit
    def fn(x):
        traces.append(1)
        x = F.dropout(x * w, 0.1)
        go.set()
        done.wait()
        return F.dropout(x, 0.5)

    (loader := threading.Thread(target=load)).start()
    masks = {tuple(fn(put(torch.ones(64), "x")).ne(0).tolist()) for _ in range(5)}
    loader.join()
    assert_equal(batches, [(torch.full((4,), 64.0), False)])
    assert len(masks) == 5 and len(traces) == 1


@pytest.mark.parametrize("how", ["from .settings import SCALE", "from . import settings; SCALE = settings.SCALE"])
def test_a_module_that_the_function_imports_is_watched(tmp_path, monkeypatch, how):
    (package := tmp_path / "project").mkdir()
    (package / "settings.py").write_text("SCALE = 1.0")
    (package / "model.py").write_text(f"def fn(x):\n    {how}\n    return x * SCALE")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        fn, x = hp.jit(importlib.import_module("project.model").fn), put(torch.ones(4), "x")
        assert fn(x).tolist() == fn(x).tolist() == [1.0] * 4
        sys.modules["project.settings"].SCALE = 2.0
        assert fn(x).tolist() == [2.0] * 4
    finally:
        for name in ("project", "project.model", "project.settings"):
            del sys.modules[name]


def test_an_abandoned_trace_leaves_another_threads_writes_alone():
    go, done, end, stats, draws = *(threading.Event() for _ in range(3)), {"scale": 2.0, "loaded": 0}, []

    def load():
        go.wait()
        stats["loaded"] += 1
        draws.append(random.random())
        done.set()
        end.wait()

    @hp.jit
    def fn(x):
        scaled = x * stats["scale"]
        go.set()
        done.wait()
        return scaled, random.random()

    (loader := threading.Thread(target=load)).start()
    with pytest.warns(EagerWarning):
        _, mine = fn(torch.ones(2))
    end.set(), loader.join()
    assert stats["loaded"] == 1 and mine != draws[0]


def test_a_checkpoint_that_repeats_a_replay_eagerly_raises():
    w, noisy = torch.ones(4, requires_grad=True), [False]
    fn = hp.jit(lambda x: (x * w).sin().tanh() * (time.time() > 0 if noisy[0] else 1))
    out = checkpoint(fn, torch.ones(4), use_reentrant=False)
    noisy[0] = True
    with warnings.catch_warnings(action="ignore"), pytest.raises(torch.utils.checkpoint.CheckpointError):
        out.sum().backward()
