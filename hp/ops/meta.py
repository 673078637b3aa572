"""Shapes, dtypes and strides of an op's results, from torch's own kernels run without data."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hp.compat import patches, private
from hp.compat.private import Op
from hp.ops import patterns
from hp.ops.operand import Operand, dense_strides
from hp.ops.schema import Kwargs, Schema, pack, results

_MOST_PROBED = 1 << 22
_one_thread = threading.RLock()  # for what `patterns` remembers
_of_thread = threading.local()

# Ops whose meta kernel is off: fn(what the meta kernel returned, the arguments by name) -> the right results.
MENDS: dict[Op, Callable[[Any, Kwargs], Any]] = {}
# Likewise, but by dtypes and the arguments that are no tensors alone, so they serve for each rank's kernels too.
STATIC_MENDS: dict[Op, Callable[[Any, Kwargs], Any]] = {}
# Ops whose meta kernel refuses valid calls: fn(the arguments by name) -> the results, for those too large to probe.
STAND_INS: dict[Op, Callable[[Kwargs], Any]] = {}


def _fakes() -> Any:
    """One for each thread: while a mode runs a kernel, all its tensors say that they are on the meta device."""
    if not hasattr(_of_thread, "mode"):
        _of_thread.mode = private.fake_mode(allow_fallback_kernels=False)
    return _of_thread.mode


def _run(schema: Schema, bound: Kwargs, make: Callable[[Operand], torch.Tensor]) -> Any:
    return schema.call(bound, [make(item) if isinstance(item, Operand) else item for item in schema.operands(bound)])


def _fake(operand: Operand) -> torch.Tensor:
    return private.fake(_fakes(), operand.layout.shape, operand.stride, operand.layout.dtype, operand.device)


def _meta(operand: Operand) -> torch.Tensor:
    return torch.empty_strided(operand.layout.shape, operand.stride, dtype=operand.layout.dtype, device="meta")


def _ones(operand: Operand) -> torch.Tensor:
    """Harmless data: zeros are valid indices, ones are valid divisors."""
    dtype = operand.layout.dtype
    data = torch.full((operand.extent,), int(dtype.is_floating_point), dtype=dtype, device="cpu")
    return data.as_strided(operand.layout.shape, operand.stride)


def shapes(schema: Schema, bound: Kwargs) -> Any:
    """The op's results as tensors without data, or NotImplemented where only the data can tell.

    Raises what torch raises for a call that it refuses.
    """
    with _one_thread, private.no_modes(), private.below_autograd(), patches.quiet_fakes():
        if schema.is_view and schema.name not in ("view_as_complex",):
            return _run(schema, bound, _meta)
        try:
            return _on_fakes(schema, bound)
        except (*private.NEEDS_DATA, *private.NO_META):
            return NotImplemented
        except Exception:
            if not (device := _probed_device(schema, bound)):
                if schema.op not in STAND_INS:
                    raise
                with _fakes():
                    return STAND_INS[schema.op](bound)
        # Meta kernels raise other exceptions than the real ones, and refuse a few valid calls: ask the real one.
        out = _probe(schema, bound)
        if torch.Tag.dynamic_output_shape in schema.op.tags:
            return NotImplemented
        with _fakes():
            blank = lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)
            return pack(out, (blank(t) if isinstance(t, torch.Tensor) else t for t in results(out)))


def _on_fakes(schema: Schema, bound: Kwargs) -> Any:
    """Not on the meta device: strides and dtypes depend on the real one."""
    mend = MENDS.get(schema.op) or STATIC_MENDS.get(schema.op)
    key, shape = (not mend and patterns.key_and_shape(schema, bound)) or (None, ())
    if known := patterns.recall(key):
        return private.fake(_fakes(), shape, dense_strides(shape, known.order), known.dtype, known.device)
    with _fakes():
        out = _run(schema, bound, _fake)
        if key:
            patterns.remember(key, shape, out)
        return mend(out, bound) if mend else out


def check_casts(schema: Schema, bound: Kwargs) -> None:
    """Meta kernels let an `out` have dtypes that some real ones refuse. Where a cast is asked for, ask the real one."""
    functional, given = schema.as_functional(bound)
    if not _probed_device(schema, bound):
        return
    wanted = [out.layout.dtype for out in results([bound[name] for name in schema.outs])]
    try:
        if [getattr(t, "dtype", None) for t in results(shapes(functional, given))] == wanted:
            return
        _probe(functional, given)
    except (RuntimeError, ValueError):  # it is the made-up data that it refuses, or it needs the dtype of `out`
        return
    _probe(schema, bound)


def _probed_device(schema: Schema, bound: Kwargs) -> torch.device | None:
    """The call's one device, if the CPU's kernel may answer for it. On a GPU, made-up data could end the process."""
    operands = [item for item in schema.operands(bound) if isinstance(item, Operand)]
    devices = {o.device for o in operands} | ({bound["device"]} if bound.get("device") else set())
    if len(devices) != 1 or any(o.extent > _MOST_PROBED for o in operands):
        return None
    (device,) = devices
    runs_on_cpu = device.type == "cuda" and not bound.get("device") and private.has_cpu_kernel(schema.op)
    return device if device.type == "cpu" or runs_on_cpu else None


def _probe(schema: Schema, bound: Kwargs) -> Any:
    with private.no_modes(), private.below_autograd(), drawing_aside(schema, bound) as changes:
        return _run(schema, bound | changes, _ones)


@contextlib.contextmanager
def drawing_aside(schema: Schema, bound: Kwargs) -> Iterator[Kwargs]:
    """For a trial run that must not move torch's generator: the arguments to change.

    Putting the generator back is the last resort, since that also undoes what other threads have drawn meanwhile.
    """
    if "generator" in bound:
        yield {"generator": torch.Generator()}
    else:
        with torch.random.fork_rng(devices=[], enabled=schema.draws(bound)):
            yield {}
