"""Plans: `{regex: P}` on the names of a module's tensors."""

import fnmatch
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hp.compat import hugging_face
from hp.errors import ShardingError
from hp.layout import Interleaved, P
from hp.layout.spec import axes_of
from hp.runtime.place import first_matches

# For each of transformers' styles: whether it splits a layer's outputs or its inputs, and in how many fused groups.
_COLUMNS, _ROWS, _EXPERTS = "outputs", "inputs", "experts"
_STYLES: dict[str, tuple[str | None, int]] = {
    **dict.fromkeys(
        "colwise colwise_rep colwise_gather_output local_colwise unit_colwise embedding_colwise".split(), (_COLUMNS, 1)
    ),
    **dict.fromkeys(
        "rowwise rowwise_rep rowwise_split_input local_rowwise unit_rowwise embedding_rowwise".split(), (_ROWS, 1)
    ),
    "grouped_gemm": (_EXPERTS, 1),
    "packed_colwise": (_COLUMNS, 2),
    "packed_rowwise": (_ROWS, 2),
    # These only say where to communicate, which hp works out.
    **dict.fromkeys(
        "replicate replicated_with_grad_allreduce sequence_parallel moe_tp_experts moe_identity_expert "
        "mla_kv_a_proj all_reduce gather local local_params ep_dispatch_experts".split(),
        (None, 1),
    ),
}
_REPLICATED = P()
_LARGE = 1 << 23  # elements of a weight


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, tied ones under each of their names."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def specs_of(module: nn.Module, plan: Mapping[str, P]) -> dict[str, P]:
    """A spec for each name. A tied tensor follows the first pattern that matches any of its names."""
    tensors, specs = named_tensors(module), [*plan.values(), P()]
    first: dict[int, int] = {}
    for name, index in first_matches(tensors, plan).items():
        first[id(tensors[name])] = min(index, first.get(id(tensors[name]), index))
    return {name: specs[first[id(tensor)]] for name, tensor in tensors.items()}


def exactly(name: str) -> str:
    return f"^{re.escape(name)}$"


def compact(specs: Mapping[str, P | None], usual: P | None = _REPLICATED) -> dict[str, P]:
    """A short plan that gives these names their specs. Those with the usual one, or None, get no pattern."""
    alike: dict[str, list[str]] = {}
    for name in specs:
        parts = (r"\d+" if part.isascii() and part.isdigit() else re.escape(part) for part in name.split("."))
        alike.setdefault("^" + r"\.".join(parts) + "$", []).append(name)
    plan: dict[str, P | None] = {}
    for pattern, names in alike.items():
        is_one = len(names) > 1 and len({specs[name] for name in names}) == 1
        plan |= {pattern: specs[names[0]]} if is_one else {exactly(name): specs[name] for name in names}
    return {pattern: spec for pattern, spec in plan.items() if spec is not None and spec is not usual}


def tp_plan(module: nn.Module, axis: str) -> dict[str, P]:
    """A Hugging Face model's own tensor-parallel plan, over `axis`. Each expert is split as a dense MLP is.

    >>> model = torch.nn.ModuleDict({"up": torch.nn.Linear(4, 8), "down": torch.nn.Linear(8, 4)})
    >>> model._tp_plan = {"up": "colwise", "down": "rowwise"}
    >>> list(hp.tp_plan(model, "tp").values())
    [P('tp'), P('tp'), P(None, 'tp')]
    """
    styles = {
        f"{prefix}.{pattern}" if prefix else pattern: style
        for prefix, inner in module.named_modules()
        for pattern, style in (getattr(inner, "_tp_plan", None) or {}).items()
    }
    experts = {
        f"{prefix}.{name}": spec
        for prefix, inner in module.named_modules()
        for name, spec in _of_experts(inner, axis).items()
    }
    if not styles and not experts:
        raise ShardingError(
            f"{type(module).__name__} has no tensor-parallel plan of its own (`_tp_plan`). "
            "hp.auto(step, batch, mesh=mesh, module=model) finds a plan for any model."
        )
    if unknown := {pattern: style for pattern, style in styles.items() if style not in _STYLES}:
        raise ShardingError(
            f"hp doesn't know the styles in {type(module).__name__}'s plan: {unknown}. It knows {', '.join(_STYLES)}. "
            "Write the plan by hand."
        )
    plan = {}
    for name, weight in module.named_parameters(remove_duplicate=False):
        owner = name.rpartition(".")[0]
        # A LoRA wrapper keeps the planned layer as its `base_layer`.
        names = name, owner, owner.removesuffix(".base_layer")
        style = next((s for n in names for pattern, s in styles.items() if _matches(n, pattern)), None)
        if style and (spec := _styled(module.get_submodule(owner), name, weight, axis, *_STYLES[style])):
            plan[exactly(name)] = spec
        elif name in experts:
            plan[exactly(name)] = experts[name]
    _warn_of_whole_weights(module, plan)
    return plan


def _of_experts(module: nn.Module, axis: str) -> dict[str, P]:
    """transformers' plans leave experts to expert parallelism. Its modules of experts say how their weights lie."""
    facts = vars(module)
    if "is_concatenated" not in facts:
        return {}
    width = Interleaved(axis, 2) if facts["is_concatenated"] and facts.get("has_gate", True) else axis
    up, down = P(None, width), P(None, None, axis)
    if facts["is_transposed"]:
        up, down = P(None, None, width), P(None, axis)
    biases = dict.fromkeys(["gate_up_proj_bias", "up_proj_bias"], P(None, width))
    return {"gate_up_proj": up, "up_proj": up, "down_proj": down, **biases}


def _warn_of_whole_weights(module: nn.Module, plan: dict[str, P]) -> None:
    """Of those that are large, or larger than any that the plan splits."""
    split = {id(x): x.numel() for name, x in module.named_parameters(remove_duplicate=False) if exactly(name) in plan}
    bound = min(_LARGE, max(split.values(), default=_LARGE))
    whole = {name: x.numel() for name, x in module.named_parameters() if id(x) not in split and x.numel() > bound}
    if whole:
        names = sorted(whole, key=whole.__getitem__, reverse=True)
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        warnings.warn(
            f"{type(module).__name__}'s tensor-parallel plan leaves {', '.join(names[:3])}{more} whole on every rank: "
            f"{sum(whole.values()):,} elements. Add patterns for them to the plan, or split them with hp.fsdp.",
            stacklevel=3,
        )


def _matches(name: str, pattern: str) -> bool:
    return name.count(".") == pattern.count(".") and fnmatch.fnmatchcase(name, pattern)


def _styled(layer: nn.Module, name: str, weight: torch.Tensor, axis: str, side: str | None, groups: int) -> P | None:
    is_bias = weight.ndim == 1 or name.endswith("bias")
    if side is None or not weight.ndim or (is_bias and side == _ROWS):
        return None
    if side == _EXPERTS:
        return P(axis)
    inputs_first = isinstance(layer, nn.Embedding) or type(layer).__name__ == "Conv1D"
    last = is_bias or (side == _COLUMNS) == inputs_first
    return P(*[None] * (weight.ndim - (1 if last else 2)), Interleaved(axis, groups) if groups > 1 else axis)


def fsdp(module: nn.Module, axis: str, plan: Mapping[str, P] | None = None) -> dict[str, P]:
    """A plan in which every parameter is also split over `axis`, on top of `plan`.

    >>> list(hp.fsdp(torch.nn.Linear(4, 8), "dp", {"weight": hp.P("tp")}).values())[:2]
    [P('tp', 'dp'), P('dp')]

    With the batch split over the same axis, each weight is gathered where it is used, and then dropped.
    """
    specs = specs_of(module, plan or {})
    stacks = {id(p) for part in module.modules() if hugging_face.is_experts(part) for p in part.parameters(False)}
    split = {
        exactly(name): also_split(specs[name], p.shape, axis, id(p) in stacks) for name, p in module.named_parameters()
    }
    return split | {pattern: spec for pattern, spec in (plan or {}).items() if pattern not in split}


def also_split(spec: P, shape: torch.Size, axis: str | tuple[str, ...], is_stack_of_experts: bool) -> P:
    if not shape or set(axes_of(axis)) & set(spec.axes):
        return spec
    entries: list[Any] = [spec[d] for d in range(max(len(shape), len(spec)))]
    free = [d for d, size in enumerate(shape) if entries[d] is None and size > 1]
    if is_stack_of_experts:  # split between the experts, it would stay put, and need room for every rank's tokens
        free.sort(key=lambda d: d == 0)
    d = free[0] if free else max(range(len(shape)), key=shape.__getitem__)
    both = (*axes_of(entries[d]), *axes_of(axis))
    if isinstance(entries[d], Interleaved):
        entries[d] = Interleaved(both, entries[d].groups)
    elif isinstance(entries[d], str | tuple | None):
        entries[d] = both
    return P(*entries, partial=spec.partial, on=spec.on)
