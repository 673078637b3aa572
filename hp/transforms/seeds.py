"""What a traced function does to torch's generators: seeding them, and putting them back, as checkpointing does.

Neither goes through dispatch. So a trace leaves each generator in a state of its own choosing after each draw,
and before the next, sees whether that is still so: if not, the state is one that it knows, or a new seed.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hp import _torch
from hp.runtime.agree import checksum
from hp.transforms.program import Storage, Var

_UNLIKELY_SEEDS = 0x5EED << 47


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def get_state(generator: torch.Generator) -> torch.Tensor:
    return generator.get_state()


def set_state(generator: torch.Generator, state: torch.Tensor) -> None:
    generator.set_state(state)


class Seeds:
    def __init__(self, emit: Callable[..., None]) -> None:
        self.emit, self.fresh = emit, itertools.count(_UNLIKELY_SEEDS)
        self.saved: dict[int, Var] = {}  # by a state's checksum: the variable that has the real state of that moment
        self.expected: dict[torch.Generator, int] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = {generator: generator.get_state() for generator in _generators()}
        self.expected = dict.fromkeys(before, 0)
        try:
            self._mark()
            yield
            self._catch_up()
        finally:
            for generator, state in before.items():
                generator.set_state(state)

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        self._catch_up()
        yield
        self._mark()

    def _mark(self) -> None:
        for generator in self.expected:
            with _torch.no_modes():
                state = generator.manual_seed(next(self.fresh)).get_state()
            var = Var(tuple(state.shape), (1,), state.dtype, state.device, Storage(0))
            self.expected[generator] = checksum(state)
            self.saved[checksum(state)] = var
            self.emit(get_state, [generator], {}, var)

    def _catch_up(self) -> None:
        for generator, expected in self.expected.items():
            with _torch.no_modes():
                state: Any = generator.get_state()
            if checksum(state) != expected:
                self.emit(set_state, [generator, self.saved.get(checksum(state), state)], {}, None, pinned=True)
