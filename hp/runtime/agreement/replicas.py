"""A check that a module has had the same writes on every rank, unlike after `if rank == 0: load_state_dict(...)`."""

from typing import Any

import torch

from hp.compat import private
from hp.runtime.agreement import agree
from hp.runtime.agreement.ledger import Note
from hp.runtime.context import state
from hp.runtime.tensor import ShardedTensor

_SAMPLED = 256  # elements of each replicated tensor
_REMEDY = (
    "Only some ranks have written to its parameters or buffers, or called eval() or train(). Do that on every rank: "
    "hp.load fills a model from a file that all can read."
)


def note_module(module: torch.nn.Module, args: Any = ()) -> None:
    """A forward pre-hook. One rank alone may still change a replicated tensor for a while, and then put it back."""
    if state.tracer:
        state.tracer.modules[module] = None
        return
    site = (ledger := agree.ledger()).site(subject := f"the state of this {type(module).__name__}")
    if not site.is_due() and not agree.always():
        return
    tensors = private.own_tensors(module)
    held = [x._value for x in tensors if isinstance(x, ShardedTensor) and not x.is_meta]
    split, whole = ([v for v in held if bool(v.layout.axes or v.layout.home) is wanted] for wanted in (True, False))
    writes = lambda values: sum(value.memory.writes for value in values)
    training = sum(inner.training for inner in module.modules())
    with private.no_modes(), private.below_autograd():
        samples = [agree.checksum(x.flatten()[:: x.numel() // _SAMPLED + 1]) for x in (v.shards[0] for v in whole)]
    of_split = f"{writes(split)} writes to its split tensors, and {training} modules in training mode"
    of_whole = f"{writes(whole)} writes to its replicated tensors"
    ledger.add((site.name, site.visits, "split"), Note(site, 2 * site.visits, subject, of_split, _REMEDY))
    note = Note(site, 2 * site.visits + 1, subject, of_whole, _REMEDY, excuse=hash(tuple(samples)))
    ledger.add((site.name, site.visits, "whole"), note)
