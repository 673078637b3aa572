"""A search's findings, in words."""

from hp.planning.candidates import Candidate, Role
from hp.planning.choice import RunnerUp
from hp.planning.search import Entry, Search

_MOST_RUNNERS_UP = 4
_WORDS = {
    Role.STAGES: "stages",
    Role.NOTHING: "copies",
    Role.BATCH: "data",
    Role.BATCH_AND_WEIGHTS: "FSDP",
    Role.BATCH_AND_EXPERTS: "experts",
    Role.SEQUENCE: "context",
    Role.TENSOR: "tensor",
}


def described(candidate: Candidate) -> str:
    axes = " x ".join(f"{_WORDS[axis.role]} {axis.size}" for axis in candidate.axes if axis.size > 1) or "one rank"
    details = {
        "FSDP over the spare axes": candidate.spreads,
        "sequence parallel": candidate.scatters,
        f"{candidate.groups} groups of positions": candidate.groups > 1,
        "some matrices whole": candidate.dropped,
    }
    return ", ".join([axes, *(words for words, applies in details.items() if applies)])


def _reason(other: Entry, best: Entry, memory: float) -> str:
    if other.cost.peak_bytes > memory:
        return "doesn't fit"
    assert other.trial and best.trial
    ours, theirs = best.trial.timing, other.trial.timing
    more = {  # a shallow trial has only the shares right
        words: getattr(theirs, part) / (theirs.seconds or 1) * other.cost.seconds - getattr(ours, part)
        for part, words in (("compute", "compute"), ("traffic", "exposed traffic"), ("bubble", "bubble"))
    }
    slower = other.cost.seconds / (best.cost.seconds or 1) - 1
    return f"{slower:.1%} slower, with more {max(more, key=more.__getitem__)}" if slower >= 0.0005 else "no faster"


def runners_up(search: Search, best: Entry, memory: float) -> tuple[RunnerUp, ...]:
    found: dict[str, RunnerUp] = {}
    for entry in sorted(search.tried, key=lambda entry: entry.cost):
        if (words := described(entry.candidate)) != described(best.candidate):
            seconds, peak = entry.cost
            found.setdefault(words, RunnerUp(words, seconds, round(peak), _reason(entry, best, memory)))
    return tuple(found.values())[:_MOST_RUNNERS_UP]


def nothing_fits(search: Search, smallest: Entry, memory: float) -> str:
    sketch, need = search.space.ways.sketch, round(smallest.cost.peak_bytes)
    ranks = search.space.mesh_of(smallest.candidate).size
    lasting = sum(search.estimator.weights.values()) * (1 + sketch.state_bytes) / ranks
    if lasting > memory:
        remedy = "Those alone don't fit: use more ranks, a narrower dtype, or an optimizer with less state"
    else:
        checkpointing = "activation checkpointing, " * sketch.is_training
        remedy = f"The rest is mostly activations: use {checkpointing}a smaller batch, or more ranks"
    return (
        f"no plan fits in {memory:,.0f} bytes a rank. The least that any needs is {need:,} bytes "
        f"({need / 1e9:.3g} GB), with {described(smallest.candidate)}. "
        "Weights, gradients and the optimizer's state take at least "
        f"{lasting:,.0f} of them. {remedy}{', or pin less' * bool(search.space.pinned)}."
    )
