"""A Trainer's batches: those of one process with the global batch, for which each rank reads only its own rows.

An *example* is what a dataset gives, and a *collator* makes a batch of several. Most collators pad each example to the
longest. So the ranks share only the longest examples, and each collates those with its own and then drops them. Any
other collator, such as one that packs or draws, gets all of a batch's examples on every rank.
"""

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from hp import trees
from hp.errors import ShardingError
from hp.layout import Layout, Mesh, P
from hp.layout.spec import axes_of
from hp.runtime.parts import from_parts
from hp.runtime.place import distribute, reshard
from hp.transforms.shard import check_specs

_SAME_FOR_ANY_ROWS = (bool, str, type(None))


@dataclasses.dataclass(frozen=True)
class Batches:
    """How batches lie on a mesh. `spec` is one for all tensors, or a dict that has one for some of a batch's keys."""

    mesh: Mesh
    spec: Any

    def __post_init__(self) -> None:
        if not all(isinstance(spec, P) for spec in self.specs) or any(spec.partial for spec in self.specs):
            raise ShardingError(f"batch_spec is {self.spec!r}. Give hp.P('dp') or the like, or a dict of those by key.")
        check_specs(self.mesh, self.spec, "batch_spec")

    @property
    def specs(self) -> list[P]:
        return list(self.spec.values()) if isinstance(self.spec, Mapping) else [self.spec]

    @property
    def axes(self) -> set[str]:
        return {axis for spec in self.specs for axis in spec.axes}

    @property
    def row_axes(self) -> tuple[str, ...]:
        return next((axes for spec in self.specs if (axes := axes_of(spec[0]))), ())

    @property
    def parts(self) -> int:
        return self.mesh.count(self.row_axes)

    def spec_of(self, key: Any, x: torch.Tensor) -> P:
        spec = self.spec.get(key, P()) if isinstance(self.spec, Mapping) else self.spec
        return P(*spec.dims[: x.ndim])

    def specs_for(self, batch: Any, rows: int | None = None) -> Any:
        """A tensor that doesn't have a row for each example, such as the bounds of packed ones, is left plain."""

        def of_leaf(key: Any, x: Any) -> P | None:
            has_rows = isinstance(x, torch.Tensor) and x.ndim and rows in (None, len(x))
            return self.spec_of(key, x) if has_rows else None

        def of_item(key: Any, item: Any) -> Any:
            inner = trees.children(item)
            return of_leaf(key, item) if inner is None else {k: of_item(key, x) for k, x in inner.items()}

        items = trees.children(batch)
        return of_leaf(None, batch) if items is None else {key: of_item(key, item) for key, item in items.items()}

    def placed(self, batch: Any, rows: int | None = None) -> Any:
        """From the whole batch, which every rank has."""
        batch = trees.map_tensors(lambda x: x.to(self.mesh.device), batch)
        return distribute(batch, self.mesh, self.specs_for(batch, rows))

    def loader(self, whole: DataLoader[Any], config: Any) -> Any:
        """`whole` gives global batches. accelerate shuffles and skips them, as it does for one process."""
        if getattr(whole, "_is_accelerate_prepared", False):
            return whole
        options = {"use_seedable_sampler": config.use_seedable_sampler, "data_seed": config.data_seed}
        prepared: Any = prepare_data_loader(whole, num_processes=1, process_index=0, dispatch_batches=False, **options)
        inner, is_stream = prepared.base_dataloader, isinstance(whole.dataset, IterableDataset)
        inner.in_order = True  # or the ranks would be at different batches
        if isinstance(inner.worker_init_fn, functools.partial) and "rank" in inner.worker_init_fn.keywords:
            inner.worker_init_fn = functools.partial(inner.worker_init_fn, rank=0)  # workers must draw alike too
        if self.parts > 1 and not is_stream and whole.batch_sampler is not None:
            vars(inner).update(dataset=_OwnRows(whole.dataset, self), pin_memory=False)
            inner.collate_fn = _Collation(_unchanged, _Joiner(self, whole.collate_fn))
        else:
            count = len if whole.batch_sampler is not None else _no_count
            both = functools.partial(_with_count, whole.collate_fn, count)
            inner.collate_fn = _Collation(both, functools.partial(self._placed_for, prepared))
        prepared._is_accelerate_prepared = True
        return finishing(prepared)

    def _placed_for(self, loader: Any, counted: tuple[Any, int | None]) -> Any:
        """Metrics are cut to the last batch's rows. accelerate works those out from a length, which a stream lacks."""
        batch, rows = counted
        if rows is not None and isinstance(loader.dataset, IterableDataset):
            loader.remainder = rows % loader.total_batch_size
        return self.placed(batch, rows)


def _unchanged(examples: Any) -> Any:
    return examples


def _no_count(example: Any) -> None:
    return None


def _with_count(collate: Callable[[Any], Any], count: Callable[[Any], Any], examples: Any) -> tuple[Any, Any]:
    return collate(examples), count(examples)


@dataclasses.dataclass
class _Collation:
    """A loader's `collate_fn`. It may run in a worker; `finish` has collectives, and runs in the rank itself."""

    start: Callable[[Any], Any]
    finish: Callable[[Any], Any]

    def __call__(self, examples: Any) -> Any:
        return self.start(examples)

    def __reduce__(self) -> Any:
        return functools.partial, (self.start,)  # for a worker that is spawned


class _Finishing(DataLoader[Any]):
    def __iter__(self) -> Any:
        return map(self.collate_fn.finish, super().__iter__())  # type: ignore[union-attr]


def finishing(prepared: Any) -> Any:
    """For one of accelerate's loaders. It fetches a batch ahead, so a collator draws when it would in one process."""
    if isinstance(getattr(prepared, "collate_fn", None), _Collation):
        prepared.base_dataloader.__class__ = _Finishing
    return prepared


@contextlib.contextmanager
def _forked_generators() -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def _next_draws() -> tuple[int, float, float]:
    with _forked_generators():
        return int(torch.randint(1 << 31, (), device="cpu")), random.random(), numpy.random.random()


class _OwnRows(Dataset[Any]):
    """Given the indices of a global batch, it reads this process's examples.

    A dataset that draws, as for augmentation, would leave the ranks' generators in different states. So it draws from
    a seed of its own for each part, which is the same on real ranks and on simulated ones.
    """

    def __init__(self, dataset: Any, batches: Batches) -> None:
        index, count = batches.mesh.part(batches.row_axes)
        self.dataset, self.parts = dataset, batches.parts
        self.own = range(self.parts) if count == 1 else [index]  # the parts that this process reads

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitems__(self, indices: list[Any]) -> tuple[list[Any], int]:
        # A worker's generator is nobody else's, and only a draw makes it differ in the next epoch.
        seed = int(torch.randint(1 << 31, (), device="cpu")) if get_worker_info() else _next_draws()[0]
        examples: list[Any] = []
        line = Mesh((self.parts,), ("parts",), backend="abstract")
        (rows,) = Layout(line, (len(indices),), P("parts")).dims
        runs = [run for part in self.own for run in rows.runs({"parts": part})]
        with _forked_generators():
            for own in filter(None, (indices[start:stop] for start, stop in runs)):
                random.seed(f"{seed} {own}")
                torch.default_generator.manual_seed(random.getrandbits(63))
                numpy.random.seed(random.getrandbits(32))
                fetch = getattr(self.dataset, "__getitems__", None)
                examples += fetch(own) if fetch else [self.dataset[index] for index in own]
        return examples, len(indices)


class _Joiner:
    """Makes the sharded batch from this process's examples, and the number of rows that all have together."""

    def __init__(self, batches: Batches, collate: Callable[[Any], Any]) -> None:
        self.batches, self.collate = batches, collate
        self.goes_by_rows: bool | None = None  # whether a row depends only on its example and on the longest

    def __call__(self, own: tuple[list[Any], int]) -> Any:
        (examples, rows), batches = own, self.batches
        if batches.mesh.backend != "distributed":
            return batches.placed(self.collate(examples), rows)
        if self.goes_by_rows is not False:
            longest = self.longest(examples)
            if self.goes_by_rows is None:
                self.goes_by_rows = _goes_by_rows(self.collate, longest)
        if self.goes_by_rows:
            part = _first_rows(self.collate(_copies(examples + longest)), len(examples), len(examples + longest))
            forms = self.from_each_part(None if part is None else _form(part))
            if all(form is not None and form == forms[0] for form in forms):
                joined = from_parts(part, batches.mesh, P(batches.row_axes))
                return reshard(joined, batches.specs_for(joined))
        return batches.placed(self.collate([each for theirs in self.from_each_part(examples) for each in theirs]), rows)

    def from_each_part(self, item: Any) -> list[Any]:
        """The `item` of each part's first rank, in the order of the parts."""
        mesh, axes = self.batches.mesh, self.batches.row_axes
        firsts = [mesh.rank_at(dict.fromkeys(mesh.axis_names, 0) | coords) for coords in mesh.coords(axes)]
        items: list[Any] = [None] * mesh.size
        dist.all_gather_object(items, item if dist.get_rank() in firsts else None)
        return [items[rank] for rank in firsts]

    def longest(self, examples: list[Any]) -> list[Any]:
        """Of the whole batch: for each size that examples have, the first one in which it is the greatest."""
        sizes = [dict(_sizes(example, "")) for example in examples]
        best: dict[str, tuple[int, int, int]] = {}
        for part, theirs in enumerate(self.from_each_part(sizes)):
            for row, of_row in enumerate(theirs):
                for path, size in {"any": 0, **of_row}.items():
                    best[path] = max(best.get(path, (-1, 0, 0)), (size, -part, -row))
        index = self.batches.mesh.part(self.batches.row_axes)[0]
        mine = sorted({-row for _, part, row in best.values() if -part == index})
        return [each for theirs in self.from_each_part([examples[row] for row in mine]) for each in theirs]


def _sizes(item: Any, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(item, Mapping | tuple):
        for key, inner in (trees.children(item) or {}).items():
            yield from _sizes(inner, f"{path}/{key}")
    elif hasattr(item, "shape"):
        yield from ((f"{path}/{dim}", size) for dim, size in enumerate(item.shape))
    elif isinstance(item, Sequence):
        yield path, len(item)


def _copies(examples: list[Any]) -> list[Any]:
    """Some collators change the examples that they are given."""
    return [trees.rebuild(each, dict(each)) if isinstance(each, Mapping) else each for each in examples]


def _first_rows(batch: Any, count: int, rows: int) -> Any:
    """None, unless all that the batch has of its examples is tensors with that many rows."""
    for leaf in trees.leaves(batch):
        if not (
            leaf.ndim and len(leaf) == rows if isinstance(leaf, torch.Tensor) else type(leaf) in _SAME_FOR_ANY_ROWS
        ):
            return None
    return trees.map_tensors(lambda x: x[:count], batch)


def _form(batch: Any) -> list[Any]:
    named = trees.named_leaves(batch, "")
    return [(path, (x.shape[1:], x.dtype) if isinstance(x, torch.Tensor) else x) for path, x in named]


def _goes_by_rows(collate: Callable[[Any], Any], examples: list[Any]) -> bool:
    """A trial, which is the same on every rank: rows must not depend on their place, on their number or on chance."""
    if getattr(getattr(collate, "data_collator", collate), "seed", None) is not None:  # a trial would use up its draws
        return False
    with _forked_generators():
        before, count = _next_draws(), len(examples)
        once, twice = collate(_copies(examples * 2)), collate(_copies(examples * 4))
        if (
            _next_draws() != before
            or _first_rows(once, 0, 2 * count) is None
            or _first_rows(twice, 0, 4 * count) is None
        ):
            return False
    pairs = zip(trees.tensors(once), trees.tensors(twice))
    return _form(once) == _form(twice) and all(torch.equal(torch.cat([x, x]), y) for x, y in pairs)
