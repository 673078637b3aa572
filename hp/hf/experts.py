"""transformers' modules of experts, run so that tokens travel. They all have one form, whatever the model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from hp.compat import private
from hp.models.experts import Rows, through_experts
from hp.runtime.tensor import layout_or_none

_PLAIN_MATH = (None, "auto", "eager", "batched_mm", "grouped_mm")  # the others have kernels of their own


def routing(implementation: str | None, theirs: Callable[..., Any]) -> Callable[..., Any]:
    """The forward of a module of experts, in place of the one that transformers has chosen."""
    return functools.partial(_forward, theirs) if implementation in _PLAIN_MATH else theirs


def _forward(theirs: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    given: Any = (*args, *(kwargs.get(name) for name in ("hidden_states", "top_k_index", "top_k_weights")[len(args) :]))
    up: Any = getattr(module, "gate_up_proj" if module.has_gate else "up_proj", None)
    is_usual = len(given) == len(args) + len(kwargs) == 3 and all(getattr(x, "ndim", 0) == 2 for x in given)
    layouts = list(filter(None, map(layout_or_none, (up, given[0]))))
    if not is_usual or not layouts or any(layout.is_manual for layout in layouts) or not given[0].numel():
        return theirs(module, *args, **kwargs)
    if private.in_vmap():  # its dim may be the one that counts the ranks
        return theirs(module, *args, **kwargs)
    if getattr(up, "ndim", 0) != 3 or module.has_post_expert_norm or module._is_expert_parallel:
        return theirs(module, *args, **kwargs)
    return through_experts(given[0], given[1], given[2], up, functools.partial(_mlp, module, up))


def _mlp(module: Any, up: torch.Tensor, rows: Rows) -> list[torch.Tensor]:
    """The shares scale the hidden layer. After it, they would have to wait for tensor parallelism's sum."""
    if _has_swiglu(module) and not (module.has_bias or module.is_transposed):
        return [rows.swiglu(up, module.down_proj)]
    inputs_first = lambda weight: weight if module.is_transposed else weight.mT
    hidden = rows.times(rows.inputs, inputs_first(up))
    if module.has_bias:
        bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        hidden = hidden + rows.times(torch.ones_like(rows.shares), bias[:, None])
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    terms = [rows.times(hidden * rows.shares.to(hidden.dtype), inputs_first(module.down_proj))]
    return [*terms, rows.times(rows.shares, module.down_proj_bias[:, None])] if module.has_bias else terms


def _has_swiglu(module: Any) -> bool:
    act: Any = getattr(module, "act_fn", None)
    is_usual = module.has_gate and getattr(module._apply_gate, "__func__", None) is moe._default_apply_gate
    return is_usual and type(act) in (torch.nn.SiLU, SiLUActivation) and not private.has_hooks(act)
