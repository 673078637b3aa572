"""What a traced function does to torch's generators: seeding them, and putting them back, as checkpointing does.

None of that goes through dispatch, so the observer reports it. A function that asks for a generator's state is given
a token: a state with an unlikely seed, which stands for the real state at that point of each replay. Otherwise a trace
leaves the generators alone, and other threads may go on drawing from them.
"""

import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from hp.compat import private
from hp.graph.program import Storage, Var
from hp.runtime.rng.generators import defaults, get_state, set_state

_unlikely_seeds = itertools.count(0x5EED << 47)


class Seeds:
    def __init__(self, emit: Callable[..., None], give_up: Callable[[str], NoReturn]) -> None:
        self.emit, self.give_up = emit, give_up
        self._tokens: dict[int, tuple[torch.Tensor, Var]] = {}  # by seed: the token, and the state that it stands for
        self._real: dict[torch.Generator, torch.Tensor] = {}  # during a call of a generator's method

    def is_token(self, x: torch.Tensor) -> bool:
        with private.no_modes(), private.no_torch_function_at_all():
            alike = x.dtype == torch.uint8 and x.is_cpu and type(x) is torch.Tensor
            return alike and any(x.equal(token) for token, _ in self._tokens.values())

    def around(self, generator: torch.Generator, method: str) -> Callable[[], None]:
        """A generator's method is about to run. The result is to be called when it has."""
        if generator not in defaults() or method not in ("get_state", "set_state", "manual_seed"):
            self.give_up(f"calls a generator's {method}")
        real = self._real[generator] = get_state(generator)
        if method == "get_state":
            var = Var(tuple(real.shape), (1,), real.dtype, real.device, Storage(0))
            generator.manual_seed(next(_unlikely_seeds))
            self._tokens[generator.initial_seed()] = get_state(generator), var
            self.emit(get_state, generator, out=var)

        def afterwards() -> None:
            seed, state = generator.initial_seed(), get_state(generator)
            self.put_back()
            if method == "set_state" and seed not in self._tokens:
                self.give_up("sets a generator to a state from outside")
            if method != "get_state":
                source: Any = self._tokens[seed][1] if method == "set_state" else state
                self.emit(set_state, generator, source)

        return afterwards

    def put_back(self) -> None:
        while self._real:
            set_state(*self._real.popitem())
