"""One CUDA graph of a function, and the memory that it works on.

A graph replays its kernels on fixed addresses, its *homes*. An input that stays put, such as a parameter, is its own
home. Any other is copied to one. Whatever tensors a call brings, a replay gives the right answer without capturing
again, which a rank could not do alone.
"""

import contextlib
import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hp.compat import private
from hp.errors import ShardingError

Tensor = torch.Tensor


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """A capture can't use the default stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_its_own() -> Iterator[None]:
    """Keep a capture apart from other graphs.

    They would share cuBLAS's workspace, which ending any of them may free. And one that the garbage collector ends
    meanwhile spoils the capture.
    """
    collects = gc.isenabled()
    gc.disable()
    private.forget_cublas_workspaces()
    try:
        yield
    finally:
        private.forget_cublas_workspaces()
        if collects:
            gc.enable()


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, it leaves the stream, the allocator and the generators usable if the capture fails."""
    pool = torch.cuda.graph_pool_handle()
    with torch.cuda.stream(_stream(device)):
        # By default any thread's CUDA call would spoil the capture, such as a DataLoader's pinning of a batch.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                private.abandon_pool(device, pool)
                with _capturing(torch.cuda.CUDAGraph(), device):  # only a finished capture frees the generators
                    torch.zeros(1, device=device)
                raise


def _view(base: Tensor, like: Tensor, start: int) -> Tensor:
    """A tensor such as `like`, from byte `start` of the storage of `base`."""
    offset = start // like.itemsize
    if base.dtype == like.dtype:
        return base.as_strided(like.shape, like.stride(), offset)
    return like.new_empty(0).set_(base.untyped_storage(), offset, like.shape, like.stride())


def _start(x: Tensor) -> int:
    return int(x.storage_offset()) * x.itemsize


def span(x: Tensor) -> range:
    """The addresses from its first element to its last."""
    extent = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride())) if x.numel() else 0
    return range(x.data_ptr(), x.data_ptr() + extent * x.itemsize)


def _each_once(x: Tensor) -> Tensor:
    """Without the repeats of an expanded dim, to which torch refuses to copy."""
    if 0 not in x.stride():
        return x
    return x.as_strided([size if step else min(size, 1) for size, step in zip(x.shape, x.stride())], x.stride())


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(map(_each_once, targets)), list(map(_each_once, sources)))


@dataclasses.dataclass
class _Block:
    """Memory that the graph allocated, and the results that lie in it, by position."""

    whole: Tensor
    results: dict[int, Tensor]
    is_lendable: bool


class _Loan(NamedTuple):
    """Marks a storage that shows a graph's block. A forward lends what it saves, which spares two copies of it."""

    whole: Tensor
    ticket: Any  # alive while any block of that replay is


class _Ticket:
    pass


def is_lent(x: Tensor) -> bool:
    return hasattr(x.untyped_storage(), "loan")


class Capture:
    """staying: the positions of the inputs that are their own homes. written: of those that the function writes.

    first_saved: the results from here on are only saved for a backward.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        inputs: list[Tensor],
        staying: Collection[int],
        written: Collection[int],
        first_saved: int,
    ) -> None:
        self.addresses = {i: inputs[i].data_ptr() for i in staying}
        self.copied = [i for i in range(len(inputs)) if i not in staying]
        self.written, self.lends = written, True
        self.ticket: Callable[[], Any] = lambda: None
        device = inputs[0].device
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # the graph's pool can't use what the allocator has cached
        before = torch.cuda.memory_reserved(device)
        self.homes = [self._home(x, i in staying) for i, x in enumerate(inputs)]
        _copy([self.homes[i] for i in self.copied], [inputs[i] for i in self.copied])
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device), _on_its_own(), _capturing(self.graph, device):
            results = run(self.homes)
        self.nbytes = torch.cuda.memory_reserved(device) - before
        self._sort(results, first_saved)

    @staticmethod
    def _home(x: Tensor, stays: bool) -> Tensor:
        if not stays:
            return x.new_empty_strided(x.shape, x.stride())
        # Holding a lent storage itself would keep the loan open.
        return _view(x.untyped_storage().loan.whole if is_lent(x) else x, x, _start(x))  # type: ignore[attr-defined]

    def _sort(self, results: Sequence[Tensor], first_saved: int) -> None:
        """Each result is a view of an input, or lies in a block."""
        sharing: dict[int, list[int]] = {}
        for i, home in enumerate(self.homes):
            sharing.setdefault(private.storage_id(home), []).append(i)
        blocks: dict[int, _Block] = {}
        self.count, self.views = len(results), list[tuple[int, Tensor, int, int]]()
        for k, result in enumerate(results):
            if inputs := sharing.get(key := private.storage_id(result)):
                i = next((i for i in inputs if result.data_ptr() in span(self.homes[i])), inputs[0])
                self.views.append((k, result, i, _start(result) - _start(self.homes[i])))
                continue
            if key not in blocks:
                whole = result.new_empty(0, dtype=torch.uint8).set_(result.untyped_storage())
                fits = not whole.nbytes % result.itemsize and whole.numel()
                blocks[key] = _Block(whole.view(result.dtype) if fits else whole, {}, k >= first_saved)
            blocks[key].results[k] = result
        self.blocks = list(blocks.values())

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        strays = [i for i, address in self.addresses.items() if inputs[i].data_ptr() != address]
        # Memory that the replay writes may be in use: by the tensor whose home a stray needs, or by a loan.
        in_use = [self._checked_home(i) for i in strays]
        if self.ticket():
            self.lends = False
            in_use += [block.whole for block in self.blocks if block.is_lendable]
        contents = [_each_once(x).clone() for x in in_use]
        moved = self.copied + strays
        # One input may be another's home, so all are read before any home is written.
        sources = [_each_once(inputs[i]).clone() if strays else inputs[i] for i in moved]
        _copy([self.homes[i] for i in moved], sources)
        try:
            self.graph.replay()
            results = self._results(inputs)
            changed = [i for i in moved if i in self.written]
            new = [self.homes[i].clone() if in_use else self.homes[i] for i in changed]
        finally:
            _copy(in_use, contents)
        _copy([inputs[i] for i in changed], new)
        return results

    def _checked_home(self, i: int) -> Tensor:
        if self.homes[i].data_ptr() != self.addresses[i]:
            raise LostMemory(
                "a tensor that a CUDA graph of hp.jit reads has been resized, which freed its memory. "
                "Make a new tensor in place of resize_, or leave out compile=True."
            )
        return self.homes[i]

    def _results(self, inputs: list[Tensor]) -> list[Tensor]:
        results: list[Any] = [None] * self.count
        for k, like, i, distance in self.views:
            results[k] = _view(inputs[i], like, _start(inputs[i]) + distance)
        ticket = _Ticket()
        if self.lends:
            self.ticket = weakref.ref(ticket)
        for block in self.blocks:
            base = self._lent(block.whole, ticket) if self.lends and block.is_lendable else block.whole.clone()
            for k, like in block.results.items():
                results[k] = _view(base, like, _start(like))
        return results

    @staticmethod
    def _lent(whole: Tensor, ticket: _Ticket) -> Tensor:
        storage: Any = whole.untyped_storage()[0 : whole.nbytes]  # a slice is a storage of its own on the same memory
        storage.loan = _Loan(whole, ticket)
        return whole.new_empty(0).set_(storage)


class LostMemory(ShardingError):
    """The graph can't be replayed any more. Nothing has been changed."""
