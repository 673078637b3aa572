"""Checks that the ranks of a job agree, so that a difference is an error on each and not a hang or a wrong number."""

import ctypes
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.layout import Mesh
from hp.layout.moves import Hop
from hp.runtime.agreement.ledger import Ledger, Note
from hp.runtime.backends import backend_of, distributed
from hp.runtime.context import state, this_thread

_SAME_TENSORS = (
    "A plain tensor stands for one value, so it must be the same on every rank. If each rank loads its own rows, "
    "choose them by mesh.part and join them with hp.from_parts. Otherwise seed the ranks alike, or pass src=0 to "
    "hp.distribute or hp.distribute_module to use rank 0's values."
)
_SAME_GENERATORS = (
    "Call torch.manual_seed with one seed on every rank. Give what one rank alone draws a torch.Generator of its own, "
    "or draw it inside torch.random.fork_rng()."
)
_ledgers: dict[str, Ledger] = {}


def always() -> bool:
    return os.environ.get("HP_CHECK", "0") not in ("", "0")


def _applies(mesh: Mesh) -> bool:
    return mesh.backend == "distributed" and mesh.size > 1 and not state.tracer


def checksum(tensor: torch.Tensor) -> int:
    with private.no_modes(), private.below_autograd():
        data = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor) if not _is_flat(tensor) else tensor
        return zlib.crc32((ctypes.c_char * data.nbytes).from_address(data.data_ptr())) if data.data_ptr() else 0


def _is_flat(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _compare(mesh: Mesh, facts: dict[str, str], remedy: str) -> None:
    with private.no_modes(), private.below_autograd():
        notes = backend_of(mesh).compare_notes(facts)
    for rank, theirs in enumerate(notes):
        if theirs.keys() != notes[0].keys():
            raise ShardingError(
                f"ranks have taken different paths ({user_line()}): rank 0 is at {', '.join(notes[0])}, "
                f"and rank {rank} at {', '.join(theirs)}. Every rank must run the same sharded ops in the same order."
            )
        for name, fact in theirs.items():
            if fact != notes[0][name]:
                raise ShardingError(
                    f"{name} differs between ranks ({user_line()}): rank 0 has {notes[0][name]}, "
                    f"and rank {rank} has {fact}. {remedy}"
                )


def _fact(x: torch.Tensor, contents: bool = True) -> str:
    has_data = contents and x.layout == torch.strided and not x.is_meta and not isinstance(x, private.FakeTensor)
    return f"{x.dtype} of shape {tuple(x.shape)}" + (f" with values of checksum {checksum(x):08x}" if has_data else "")


def on_tensors(mesh: Mesh, named: Iterable[tuple[str, torch.Tensor]], contents: bool = True) -> None:
    """Compare plain tensors now. For the functions that every rank must call."""
    if _applies(mesh) and (facts := {path: _fact(x, contents) for path, x in named}):
        _compare(mesh, facts, _SAME_TENSORS)


def ledger() -> Ledger:
    return _ledgers.get(role := this_thread.role) or _ledgers.setdefault(role, Ledger(role))


def has_peers(mesh: Mesh) -> bool:
    """Whether other processes share the mesh. Asking starts the job."""
    return mesh.backend == "distributed" and mesh.size > 1 and distributed.backend(mesh).has_peers


def note_plain(mesh: Mesh, subject: str, tensors: Sequence[torch.Tensor], recipe: int = 0) -> None:
    """Plain tensors meet sharded ones. `recipe` is a checksum of what is done to them first."""
    if mesh.backend != "distributed" or mesh.size == 1:
        return
    if state.tracer:
        return state.tracer.meets_plain(mesh, tensors)
    site = (mine := ledger()).site(subject)
    if site.is_due() or always():
        facts = [_fact(x) for x in tensors] + [f"constants of checksum {recipe:08x}"] * bool(recipe)
        more = f", and more of checksum {zlib.crc32(repr(facts).encode()):08x}" * (len(facts) > 2)
        mine.add((site.name, site.visits), Note(site, site.visits, subject, ", ".join(facts[:2]) + more, _SAME_TENSORS))


_drawn_on: set[Mesh] = set()


def note_draw(mesh: Mesh, op: Any, generator: torch.Generator | None, is_split: bool) -> None:
    """A sharded op is about to draw. Every draw is noted: one rank's extra draw would spoil all that follow."""
    if mesh.backend != "distributed" or mesh.size == 1:
        return
    if state.tracer:
        return state.tracer.draws_sharded(mesh, op, is_split)
    on_host = mesh.device.type == "cpu" or mesh.rng == "sharded"
    with private.no_modes(), private.below_autograd():
        generator = generator or (torch.default_generator if on_host else None)
        seed = checksum(generator.get_state() if generator else torch.cuda.get_rng_state(mesh.device))
    site = (mine := ledger()).site(subject := f"the random generator's state at {op}")
    last = mine.notes.get(site.name)  # one note stands for all of a site's draws since the last comparison
    fact = f"checksum {zlib.crc32(f'{last and last.fact} {seed}'.encode()):08x}"
    urgent = site.is_due() or bool(last and last.urgent)
    mine.add(site.name, Note(site, last.number + 1 if last else 0, subject, fact, _SAME_GENERATORS, urgent))
    if is_split and (mesh not in _drawn_on or always()) and has_peers(mesh):  # every rank draws its part of it
        _drawn_on.add(mesh)
        mine.compare_now("draw")


def before_collective(mesh: Mesh, axes: Sequence[str]) -> Callable[[], None] | None:
    """Compare the notes so far. If there is a result, call it when the collective over `axes` has ended."""
    if not has_peers(mesh):
        return None
    mine = ledger()
    return mine.at_collective(bool(mine.notes) and mesh.device.type == "cpu" and mesh.count(axes) == mesh.size)


def on_gradient(mesh: Mesh) -> None:
    """A parameter gets its gradient. Where nothing is split no collective ever comes, so notes are compared here."""
    if _applies(mesh) and has_peers(mesh):
        ledger().at_gradient()


def all_are_here(mesh: Mesh, doing: str) -> None:
    """For a collective that the user's code brings forward. Had one rank alone done so, it would meet another one."""
    if _applies(mesh) and has_peers(mesh) and not ledger().meets_all(doing):
        raise ShardingError(
            f"{user_line()} {doing}, which takes a collective, but not every rank does. "
            "Do that on every rank, or after backward has returned."
        )


def on_collective(hops: Sequence[Hop], op: Any) -> None:
    """With HP_CHECK=1, compare what each rank is about to start."""
    if _applies(mesh := hops[0].source.mesh) and always() and not state.pipelined:
        told = "; ".join(f"the {h.kind} over {h.axes} from {h.source} to {h.target}, for {op}" for h in hops)
        _compare(mesh, {"the next collective": told}, "Every rank must run the same sharded ops in the same order.")
