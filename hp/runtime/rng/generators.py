"""Reading and setting torch's default generators, unseen by any tracer."""

import contextlib
from collections.abc import Iterator

import torch

from hp.compat import private


def defaults() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def get_state(generator: torch.Generator) -> torch.Tensor:
    with private.no_modes():
        return generator.get_state()


def set_state(generator: torch.Generator, state: torch.Tensor) -> None:
    with private.no_modes(), private.no_torch_function_at_all():
        generator.set_state(state)


@contextlib.contextmanager
def undrawn() -> Iterator[None]:
    """Put the generators back after a block."""
    before = {generator: get_state(generator) for generator in defaults()}
    try:
        yield
    finally:
        for generator, state in before.items():
            set_state(generator, state)
