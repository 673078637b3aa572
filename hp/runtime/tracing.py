"""What the runtime knows of a trace: what it tells the tracer, and what it asks the transform that is tracing."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch

from hp.errors import ShardingError, user_line
from hp.layout import Mesh
from hp.layout.moves import Hop
from hp.runtime.record import Collective
from hp.runtime.shards import Shards
from hp.runtime.value import Value


class Policy:
    """What a transform does where there is no data to go on. These defaults refuse."""

    name: str  # of the transform
    compiles = False  # whether the program goes to Inductor, and on a GPU into a CUDA graph
    shows_eager_run = False  # whether the trace must have the collectives of an eager run, since no pass will follow
    sees_all_stages = False  # whether it must have the kernels of other processes' stages too
    sketches_experts = False  # whether a layer of experts is traced as a dense one of the same cost

    def guess(self, x: torch.Tensor) -> torch.Tensor:
        """The values of `x`, which Python wants to read."""
        raise self.needs_data("reads a tensor's value")

    def without_data(self, op: Any, args: Any) -> Any:
        raise self.needs_data(f"calls {op}, whose result depends on a tensor's values")

    def needs_data(self, what: str) -> ShardingError:
        return ShardingError(
            f"{user_line()} {what}, but {self.name} traces without data, "
            "so neither a branch nor a size can depend on it. "
            "Use torch.where or a mask of fixed size, or do that part outside the traced function."
        )

    def cannot_replay(self, cause: str) -> NoReturn:
        """The function is about to do something that no program can repeat. `cause` follows the user's line."""
        raise ShardingError(f"{user_line()} {cause}, which {self.name} can't trace. Do that part outside it.")

    def inexact(self, cause: str) -> None:
        """The trace can go on and be looked at, but its program must not run."""

    def check(self, op: Any, args: Any, kwargs: Any) -> None:
        """An op is about to run."""

    def device_for(self, device: torch.device) -> torch.device:
        """Where the stand-in for a tensor on `device` is."""
        return device

    def call_jitted(self, run: Callable[[], Any], compile: bool) -> Any:
        return run()

    def expects_rows(self, ends: torch.Tensor, share: float) -> None:
        """With balanced routing, that share of the rows that `ends` deals out to experts is in use."""

    def meets_experts(self, matrices: torch.Tensor) -> None:
        """In such a sketch."""

    def meets_a_pipeline(self) -> None:
        """One with stages is about to be traced as a plain loop."""

    def attribute(self, owner: Any, name: str) -> Any:
        """What `owner.name` is to the function, for an optimizer, a scheduler or a gradient scaler."""
        return object.__getattribute__(owner, name)

    def before_assigning(self, owner: Any, name: str) -> None:
        """Likewise."""

    def outside_users_code(self) -> contextlib.AbstractContextManager[None]:
        """Entered for each of the user's ops."""
        return contextlib.nullcontext()


class Tracing(Protocol):
    """See `hp.graph.tracer.Tracer`."""

    policy: Policy
    captured: dict[int, tuple[torch.Tensor, Any]]
    modules: dict[torch.nn.Module, None]
    layer_size: int

    def value_of(self, x: Any) -> Value: ...
    def request(self, name: str, x: Any, run: Callable[[], Any], pinned: bool = ..., aliases: bool = ...) -> Any: ...
    def refreshes(self, mirror: Value, run: Callable[[], None]) -> None: ...
    def effect(self, function: Callable[..., Any], *args: Any) -> None: ...
    def move(self, hop: Hop, entry: Collective | None, value: Value, run: Callable[[], Value]) -> Value: ...
    def pack(self, count: int) -> None: ...
    def captures(self, x: Any) -> None: ...
    def exchange(self, hop: Hop, shards: Shards, entry: Collective, device: torch.device) -> Shards: ...
    def takes(self, operand: Value, moved: Value) -> None: ...
    def keeps(self, value: Value) -> None: ...
    def uses(self, value: Value) -> None: ...
    def overwrites(self, value: Value) -> None: ...
    def meets_plain(self, mesh: Mesh, tensors: Sequence[torch.Tensor]) -> None: ...
    def draws_sharded(self, mesh: Mesh, op: Any, is_split: bool) -> None: ...
