"""Turning flex_attention's mods, `score_mod` and `mask_mod`, into source text and a list of the tensors that they use.

A mod is called once, on scalars without data, and each torch call that depends on those becomes a line of the text.
Any other call just runs, so the text needs nothing of the user's closures or globals. `ops/flex.py` has its form.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from hp import trees
from hp.compat import private
from hp.errors import ShardingError, user_line
from hp.ops import flex
from hp.ops.operand import dense_strides
from hp.runtime.context import state

Tensor = torch.Tensor
_ABOUT_FORM = ("__get__", "__len__", "size", "dim", "numel")
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.memory_format, torch.layout)


def _is_scalar_index(part: Any) -> bool:
    return isinstance(part, Tensor) and not part.ndim and part.dtype in (torch.int32, torch.int64)


class Mods(TorchFunctionMode):
    """Records the mods of one call, which share `captured`. `sizes` are the call's batch, heads and queries."""

    def __init__(self, sizes: Sequence[int | None], device: torch.device) -> None:
        super().__init__()
        self.sizes, self.device = dict(zip("BHM", sizes)), device
        self.captured: list[Tensor] = []
        self.roles: list[str] = []  # see `ops/rules/flex.py`
        self.has_read = False  # whether a mod has computed something from other tensors alone, as it was recorded
        self._fakes = private.fake_mode()
        self._names: dict[int, tuple[str, Tensor]] = {}  # by id: what depends on the mod's arguments
        self._lines: list[str] = []

    def source(self, mod: Callable[..., Any], score: torch.dtype | None = None) -> str:
        """`score` is the dtype of a score_mod's first argument. A mask_mod has none."""
        kinds = ({"score": score} if score else {}) | dict.fromkeys(("B", "H", "M", "n"), torch.int64)
        arguments = [private.fake(self._fakes, (), (), dtype, self.device) for dtype in kinds.values()]
        self._names, self._lines = {id(x): (name, x) for name, x in zip(kinds, arguments)}, []
        with self:
            result = mod(*arguments)
        lines = "def mod(score, b, h, m, n, B, H, M, x):", *self._lines, f"return {self._spelled(result)}"
        return "\n    ".join(lines)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = trees.tensors((args, kwargs))
        if not any(id(x) in self._names for x in tensors):
            result = func(*args, **kwargs)
            asks_form = getattr(func, "__name__", "") in _ABOUT_FORM and not isinstance(result, Tensor)
            self.has_read |= bool(tensors) and not asks_form
            return result
        own_work = state.tracer.policy.outside_users_code() if state.tracer else contextlib.nullcontext()
        with own_work, private.no_modes(), private.below_autograd():
            return self._index(*args) if func is Tensor.__getitem__ else self._call(func, args, kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = self._without_data(func, args, kwargs)
        if not trees.tensors(result) and result is not None:  # such as a dtype or a shape
            return result
        name = str(func) if isinstance(func, private.Op | private.Packet) else resolve_name(func)
        if name is None:
            raise ShardingError(f"a mod of flex_attention calls {func} ({user_line()}). Use torch's own functions.")
        words = [*map(self._spelled, args), *(f"{key}={self._spelled(item)}" for key, item in kwargs.items())]
        if name.endswith(".__get__"):
            return self._line(f"{words[0]}.{name.split('.')[-2]}", result)
        if name.startswith("torch.Tensor."):
            name = words.pop(0) + name.removeprefix("torch.Tensor")
        elif isinstance(func, private.Op | private.Packet):
            name = f"torch.ops.{name}"
        return self._line(f"{name}({', '.join(words)})", result)

    def _index(self, x: Tensor, key: Any) -> Tensor:
        parts = key if isinstance(key, tuple) else (key,)
        words, roles = list(map(self._spelled, parts)), ["_"] * x.ndim
        for d, part in enumerate(parts[: x.ndim] if id(x) not in self._names else ()):
            if type(part) not in (int, slice) and not _is_scalar_index(part):  # later parts may be for other dims
                break
            if self.sizes.get(words[d]) == x.shape[d] and words[d].lower() not in roles:
                words[d] = roles[d] = words[d].lower()
        # torch would read a scalar index. Any number gives the same shape.
        result = self._without_data(Tensor.__getitem__, (x, tuple(0 if _is_scalar_index(p) else p for p in parts)), {})
        table = self._spelled(x) if id(x) in self._names else self._capture(x, "".join(roles))
        return self._line(f"{table}[{', '.join(words) or '()'}]", result)

    def _without_data(self, func: Any, args: Any, kwargs: Any) -> Any:
        def fake(x: Tensor) -> Tensor:
            if id(x) in self._names:
                return x
            return private.fake(self._fakes, x.shape, dense_strides(x.shape), x.dtype, x.device)

        args, kwargs = trees.map_tensors(fake, (args, kwargs))
        try:
            with self._fakes:
                return func(*args, **kwargs)
        except private.NEEDS_DATA:
            raise ShardingError(
                f"a mod of flex_attention reads the value of a score or an index ({user_line()}). Use torch.where."
            ) from None

    def _line(self, expression: str, result: Any) -> Any:
        name = f"t{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        if isinstance(result, Tensor):
            self._names[id(result)] = name, result
        else:
            self._names.update({id(x): (f"{name}[{k}]", x) for k, x in enumerate(result or ())})
        return result

    def _capture(self, x: Tensor, roles: str) -> str:
        """A tensor is captured once for each way of looking into it, since each may need another split."""
        for k, (other, its) in enumerate(zip(self.captured, self.roles)):
            if other is x and its == roles:
                return f"x[{k}]"
        self.captured.append(x)
        self.roles.append(roles)
        return f"x[{len(self.captured) - 1}]"

    def _spelled(self, item: Any) -> str:
        if isinstance(item, Tensor):
            return self._names[id(item)][0] if id(item) in self._names else self._capture(item, "_" * item.ndim)
        if isinstance(item, list | tuple):
            inner = "".join(f"{self._spelled(part)}, " for part in item)
            return f"[{inner}]" if isinstance(item, list) else f"({inner})"
        if isinstance(item, slice):
            return f"slice{self._spelled((item.start, item.stop, item.step))}"
        if isinstance(item, torch.device):
            return repr(str(item))
        if hasattr(item, "item"):  # a number of NumPy's
            item = item.item()
        if type(item) not in _LITERALS:
            raise ShardingError(f"a mod of flex_attention uses {item!r} ({user_line()}). Use tensors and numbers.")
        return repr(item)


@dataclasses.dataclass(frozen=True)
class MaskMod:
    """A mask_mod as a tree of tensors, which is equal for closures that compute alike."""

    source: str
    captured: list[Tensor]

    def __call__(self, b: Tensor, h: Tensor, m: Tensor, n: Tensor) -> Tensor:
        return flex.function_of(self.source)(None, b, h, m, n, b, h, m, self.captured)
