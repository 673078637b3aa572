"""Schedules, as lists."""

import collections

from hypothesis import given, settings
from hypothesis import strategies as st

from hp.transforms.pipeline.schedules import BACKWARD, FORWARD, SCHEDULES, WEIGHTS, Entry, timeline

SIZES = dict(ranks=st.integers(1, 9), per_rank=st.integers(1, 4), count=st.integers(1, 24))
COSTS = {FORWARD: 1, BACKWARD: 2}


def source(entry, stages):
    """The entry that sends this one its input."""
    stage = entry.stage + {FORWARD: -1, BACKWARD: 1, WEIGHTS: stages}[entry.kind]
    return entry._replace(stage=stage) if 0 <= stage < stages else None


def ends_with_blocking_sends(entries, stages, ranks):
    """Each rank goes through the list as `Running` does, but no send is buffered: both ends must be at it."""
    receiver = {source(entry, stages): entry.stage % ranks for entry in entries}
    steps = [collections.deque() for _ in range(ranks)]
    for entry in entries:
        steps[own := entry.stage % ranks].append(("run", entry))
        for rank in {own, receiver[entry]} if receiver.get(entry, own) != own else ():
            steps[rank].append(("send", entry))
    has = [set() for _ in range(ranks)]

    def advance(rank):
        what, entry = steps[rank][0]
        earlier = {BACKWARD: FORWARD, WEIGHTS: BACKWARD}.get(entry.kind)
        needs = {source(entry, stages), earlier and entry._replace(kind=earlier)} - {None}
        taking_part = [rank] if what == "run" else [entry.stage % ranks, receiver[entry]]
        if needs <= has[entry.stage % ranks] and all(steps[r] and steps[r][0] == (what, entry) for r in taking_part):
            return [has[r].add(steps[r].popleft()[1]) for r in taking_part]

    while any([advance(rank) for rank in range(ranks) if steps[rank]]):
        pass
    return not any(steps)


@settings(max_examples=150)
@given(st.sampled_from(sorted(SCHEDULES)), st.randoms(use_true_random=True), *SIZES.values())
def test_no_list_can_deadlock_whatever_the_stages_cost(name, draws, ranks, per_rank, count):
    stages, kinds = ranks * per_rank, [FORWARD, BACKWARD] + [WEIGHTS] * (name == "zero_bubble")
    entries = SCHEDULES[name](stages, ranks, count)
    assert sorted(entries) == sorted(Entry(s, m, kind) for s in range(stages) for m in range(count) for kind in kinds)
    timed = [span.entry for span in timeline(entries, stages, ranks, lambda _: draws.randrange(3))]
    assert ends_with_blocking_sends(entries, stages, ranks) and ends_with_blocking_sends(timed, stages, ranks)
    order = [(entry.stage, entry.kind, entry.microbatch) for entry in timed]
    assert sorted(order, key=lambda item: item[:2]) == sorted(order)  # each task sees microbatches in the loop's order


def test_a_list_that_deadlocks_is_found_out():
    entries = SCHEDULES["1f1b"](2, 2, 2)
    assert not ends_with_blocking_sends(sorted(entries, key=lambda entry: entry.stage), 2, 2)


@given(**SIZES)
def test_1f1b_holds_activations_for_a_bounded_number_of_forwards(ranks, per_rank, count):
    held = collections.Counter()
    for entry in SCHEDULES["1f1b"](ranks * per_rank, ranks, count):
        held[entry.stage % ranks] += 1 if entry.kind == FORWARD else -1
        assert held[entry.stage % ranks] <= ranks * per_rank


@given(ranks=SIZES["ranks"], per_rank=SIZES["per_rank"], rounds=st.integers(1, 4))
def test_1f1b_has_megatrons_bubble(ranks, per_rank, rounds):
    stages, count = ranks * per_rank, ranks * rounds
    spans = timeline(SCHEDULES["1f1b"](stages, ranks, count), stages, ranks, lambda entry: COSTS[entry.kind])
    assert max(span.end for span in spans) == 3 * (count * per_rank + ranks - 1)


@given(ranks=st.integers(2, 9), per_rank=SIZES["per_rank"], rounds=st.integers(2, 4))
def test_zero_bubble_has_at_most_half_of_that(ranks, per_rank, rounds):
    stages, count = ranks * per_rank, ranks * rounds
    spans = timeline(SCHEDULES["zero_bubble"](stages, ranks, count), stages, ranks, lambda _: 1)
    assert max(span.end for span in spans) <= 3 * count * per_rank + 1.5 * (ranks - 1)
