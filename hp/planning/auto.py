"""auto."""

import dataclasses
import math
import numbers
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from hp.errors import ShardingError
from hp.layout import Layout, Mesh, P
from hp.layout.mesh import process
from hp.models.plans import compact, named_tensors, specs_of
from hp.planning.candidates import Space
from hp.planning.choice import Choice
from hp.planning.depth import stacks_in
from hp.planning.reasons import described, nothing_fits, runners_up
from hp.planning.search import Entry, Search
from hp.planning.sketch import Sketch, nbytes, sketch_of
from hp.planning.trials import Subject
from hp.planning.ways import Ways
from hp.runtime.context import state
from hp.runtime.place import first_matches
from hp.runtime.tensor import layout_or_none
from hp.timing.hardware import Hardware, check_hardware, check_positive
from hp.transforms.jit.jitted import without_jit
from hp.trees import leaves


def auto(
    fn: Callable[..., Any],
    *args: Any,
    mesh: Mesh | int,
    module: nn.Module | None = None,
    hardware: Hardware | None = None,
    memory: float | None = None,
    pinned: Mapping[str, P] | None = None,
) -> Choice:
    """The fastest way to shard `fn(*args)` that fits in memory. Nothing runs, and `args` and `module` stay as they are.

    >>> model = torch.nn.Linear(1024, 1024, device="meta")
    >>> step = lambda x: model(x).sum().backward()
    >>> batch = torch.empty(1 << 20, 1024, device="meta")
    >>> choice = hp.auto(step, batch, mesh=8, module=model, hardware=hp.Hardware.named("h100"))
    >>> choice.shape, choice.in_specs[0].axes == choice.axis_names
    ((8,), True)

    fn: the step as one device would run it, with backward and the optimizer. It is called many times, without data.
    args, module: plain, and perhaps on the meta device.
    mesh: a Mesh, or a number of ranks, whose arrangement is then chosen too.
    hardware: by default this machine is measured, and then every rank must call `auto`.
    memory: the bytes that a rank may hold; by default the hardware's.
    pinned: a plan that is kept. A spec that has only `on`, as from `hp.stages`, keeps just the stage.
    """
    subject = Subject(fn, args, nn.Module() if module is None else without_jit(module))
    _check(subject, mesh, memory)
    fixed, device = _pinned(subject.module, pinned or {}, mesh), _device(subject, mesh)
    if hardware is None:
        hardware = Hardware.measure(mesh if isinstance(mesh, Mesh) else _flat_mesh(mesh, device))
    check_hardware(hardware)
    limit = hardware.memory if memory is None else memory
    try:
        _show("tracing the step")
        ways = Ways(_sketch(subject, device, hardware), device)
        subject = dataclasses.replace(subject, may_write=ways.sketch.writes)
        search = Search(subject, Space(ways, mesh, device, subject.sources, fixed), hardware, _show_progress)
        best = search.fastest(limit) or search.smallest()
    finally:
        _show("")
    if best is None:
        raise next(iter(search.failures.values()), None) or ShardingError(
            f"no arrangement of {mesh} ranks has the axes that `pinned` names. Pass a Mesh that has them."
        )
    if best.cost.peak_bytes > limit:
        raise ShardingError(nothing_fits(search, best, limit))
    _warn(ways.sketch)
    return _choice(search, best, limit, pinned or {})


def _check(subject: Subject, mesh: Any, memory: Any) -> None:
    if not callable(subject.fn) or not isinstance(subject.module, nn.Module):
        raise ShardingError("hp.auto takes the step first, then its arguments, and an nn.Module as module=.")
    if not isinstance(mesh, Mesh):
        check_positive("mesh, if it is no hp.Mesh,", mesh, numbers.Integral)
    if memory is not None and memory != math.inf:
        check_positive("memory", memory)
    if state.tracer:
        raise ShardingError("hp.auto can't be called in a function that is being traced. Call it first.")
    if any(isinstance(leaf, Layout) for leaf in leaves(subject.args)):
        raise ShardingError('hp.auto takes tensors, not layouts. torch.empty(shape, device="meta") takes no memory.')
    for source, x in subject.sources.items():
        if nn.parameter.is_lazy(x):
            raise ShardingError(f"{source} has no shape yet. Call the module once before hp.auto.")
        if layout_or_none(x):
            raise ShardingError(
                f"{source if isinstance(source, str) else 'an argument'} is sharded already. Call hp.auto on plain "
                "tensors, and give what must be kept as pinned=."
            )


def _pinned(module: nn.Module, plan: Mapping[str, P], mesh: Mesh | int) -> dict[str, P]:
    """By name, for each tensor that the plan matches under any of its names."""
    tensors, specs = named_tensors(module), specs_of(module, plan)
    matched = {id(tensors[name]) for name, index in first_matches(tensors, plan).items() if index < len(plan)}
    fixed = {name: specs[name] for name, x in tensors.items() if id(x) in matched}
    for name, spec in fixed.items() if isinstance(mesh, Mesh) else ():
        try:
            Layout(mesh, tensors[name].shape, spec)  # type: ignore[arg-type]
        except ShardingError as error:
            raise ShardingError(f"pinned, for {name}: {error}") from None
    stages = 1 + max((spec.home.indices[-1] for spec in fixed.values() if spec.home), default=0)
    if not isinstance(mesh, Mesh) and mesh % stages:
        raise ShardingError(f"the pinned stages lie on {stages} indices, and {mesh} ranks are no multiple of that.")
    return fixed


def _device(subject: Subject, mesh: Mesh | int) -> torch.device:
    """Whose kernels are traced. Without a GPU, torch can't differentiate CUDA tensors."""
    devices = [mesh.device] if isinstance(mesh, Mesh) else [x.device for x in subject.sources.values()]
    return next((d for d in devices if d.type == "cuda" and torch.cuda.is_available()), torch.device("cpu"))


def _flat_mesh(ranks: int, device: torch.device) -> Mesh:
    is_the_job = (job := process()) and job[1] > 1
    return Mesh(
        (job[1] if job and is_the_job else ranks,), ("x",), device=device, backend="auto" if is_the_job else "abstract"
    )


def _sketch(subject: Subject, device: torch.device, hardware: Hardware) -> Sketch:
    if stacks := list(stacks_in(subject.module)):
        try:
            return sketch_of(subject, stacks, device, hardware)
        except Exception:  # its layers can't be skipped. If the error is the step's own, it comes again
            pass
    return sketch_of(subject, [], device, hardware)


def _warn(sketch: Sketch) -> None:
    if sketch.guessed:
        warnings.warn(
            "the step reads a number from a tensor, or has a size that depends on data. hp.auto has made that up, and "
            "hp.jit will refuse the step: run it without jit, or return the tensor and read it outside.",
            stacklevel=3,
        )
    if sketch.other_bytes > max(sum(map(nbytes, sketch.sources)) / 10, 1 << 20):
        warnings.warn(
            f"the step uses {sketch.other_bytes:,} bytes of tensors that hp.auto can't shard, which stay whole on "
            "every rank. Pass the model as module=, and other tensors as arguments, or in lists, dicts or dataclasses.",
            stacklevel=3,
        )


def _show(text: str) -> None:
    """On one line of the first rank's stderr, which the next call writes over."""
    if not (process() or (0,))[0]:
        print(f"\r{f'hp.auto: {text}' if text else '':79}", end="" if text else "\r", file=sys.stderr, flush=True)


def _show_progress(search: Search) -> None:
    _show(f"traced {len(search.tried)} of {len(search.entries):,} plans")


def _choice(search: Search, best: Entry, memory: float, pinned: Mapping[str, P]) -> Choice:
    specs, subject, fixed = search.space.specs(best.candidate), search.subject, search.space.pinned
    assert best.trial
    own = {name: specs.of_sources[name] for name in named_tensors(subject.module)}
    plan = compact({name: None if fixed.get(name) is spec else spec for name, spec in own.items()})
    return Choice(
        shape=specs.mesh.shape,
        axis_names=specs.mesh.axis_names,
        in_specs=subject.in_specs(specs),
        out_specs=best.trial.out_specs,
        plan=plan | {pattern: spec for pattern, spec in pinned.items() if pattern not in plan},
        outputs=compact({name: specs.of_outputs.get(name) for name, _ in subject.module.named_modules()}, None),
        seconds=best.trial.timing.seconds,
        peak_bytes=best.trial.peak_bytes,
        timing=best.trial.timing,
        description=described(best.candidate),
        runners_up=runners_up(search, best, memory),
        _mesh_options=_options(search.space),
    )


def _options(space: Space) -> dict[str, Any]:
    """Those of a given mesh that are not the defaults."""
    device = space.mesh.device if isinstance(space.mesh, Mesh) else space.device
    found: dict[str, Any] = {} if device.type == "cpu" else {"device": device.type}
    if isinstance(mesh := space.mesh, Mesh):
        usual = Mesh(mesh.shape, mesh.axis_names, backend="abstract")
        found |= {name: getattr(mesh, name) for name in ("ranks", "rng") if getattr(mesh, name) != getattr(usual, name)}
    return found
