"""distribute_module."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from hp import trees
from hp.compat import hugging_face, private
from hp.errors import ShardingError
from hp.layout import Mesh, P
from hp.models.layers import gather_by_layers
from hp.models.plans import named_tensors, specs_of
from hp.models.precision import cast_during_calls, check_dtypes, give_casting_tables
from hp.models.replace import aliases_among, replace_contents
from hp.models.stages import mark_stages
from hp.ops.operand import Operand
from hp.runtime import adjacent
from hp.runtime.agreement import agree, replicas
from hp.runtime.context import state
from hp.runtime.place import check_mesh, check_src, first_matches, layout_for, layout_of, place
from hp.runtime.reshard import Request, move
from hp.runtime.tensor import ShardedTensor, wrap
from hp.runtime.value import Value, blank
from hp.transforms.shard import check_specs

M = TypeVar("M", bound=nn.Module)


def distribute_module(
    module: M,
    mesh: Mesh,
    plan: Mapping[str, P] | None,
    *,
    outputs: Mapping[str, Any] | None = None,
    init: Callable[[nn.Module], Any] | None = None,
    src: int | None = None,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
) -> M:
    """Shard a module's parameters and buffers in place. They keep their identity, so ties and optimizers hold.

    >>> layer = hp.distribute_module(torch.nn.Linear(4, 8), hp.Mesh((2,), ("tp",)), {"weight|bias": hp.P("tp")})
    >>> hp.layout_of(layer(torch.ones(3, 4)))
    f32[3, 8@tp]

    plan: `{regex: P}` on their names. The first match wins, and the rest is replicated.
    outputs: `{regex: P}` on submodules' names. What they return is resharded.
    init: called on each submodule, children first, to fill a model built on the meta device once its shards exist.
        Without it, such a model waits for `hp.load`.
    src: the rank whose values count. Without it, every rank must hold the same.
    param_dtype: forward and backward see the parameters, and the module's floating inputs, cast to it.
    reduce_dtype: gradients are summed across ranks in it; by default in `param_dtype`. `.grad` keeps its own dtype.
    """
    check_mesh(mesh)
    check_dtypes(param_dtype=param_dtype, reduce_dtype=reduce_dtype)
    check_src(mesh, src)
    specs, outputs, submodules = specs_of(module, plan or {}), dict(outputs or {}), dict(module.named_modules())
    check_specs(mesh, outputs, "outputs")
    hooked = first_matches(submodules, dict.fromkeys(outputs, P()))
    sharded_before = {id(x) for x in module.parameters() if isinstance(x, ShardedTensor)}
    _distribute(named_tensors(module), mesh, specs, src)
    empty = {name: x for name, x in named_tensors(module).items() if x.is_meta}
    if mesh.backend != "abstract":
        if init:
            _initialise(module, empty, init, mesh)
            _distribute(named_tensors(module), mesh, specs, None)  # it may have put new tensors in place of ours
        elif empty:
            _recompute_buffers(module, mesh)
            module.register_forward_pre_hook(_check_filled)
    _lay_side_by_side(module, sharded_before)
    if param_dtype or reduce_dtype:  # first, since layers hold on to the tables
        give_casting_tables(module, param_dtype, reduce_dtype)
    layer_size = gather_by_layers(module, param_dtype)
    for x in module.parameters():
        vars(x)["_reduction"] = layer_size, reduce_dtype or param_dtype or vars(x).get("_reduction", (0, None))[1]
    if mesh.backend == "distributed" and mesh.size > 1 and not private.has_pre_hook(module, replicas.note_module):
        module.register_forward_pre_hook(replicas.note_module)
    mark_stages(module)
    _meet_transformers(module, mesh)
    for name, index in hooked.items():
        if index < len(outputs):
            spec = list(outputs.values())[index]
            submodules[name].register_forward_hook(functools.partial(_reshard_output, mesh, spec, name))
    if param_dtype or reduce_dtype:  # last, so that its hooks come around the others
        cast_during_calls(module, param_dtype)
    return module


def replicate_plain_tensors(module: nn.Module, mesh: Mesh) -> None:
    """For what was added after sharding, such as an adapter. As under DDP, the first rank's values count."""
    reduction = next((vars(x)["_reduction"] for x in module.parameters() if "_reduction" in vars(x)), None)
    added = {name: x for name, x in named_tensors(module).items() if not isinstance(x, ShardedTensor)}
    _distribute(added, mesh, {}, src=0)
    for x in added.values():
        if reduction and isinstance(x, nn.Parameter):
            vars(x)["_reduction"] = reduction


def _meet_transformers(module: nn.Module, mesh: Mesh) -> None:
    hugging_face.adapt_if_in_use()
    models = list(filter(hugging_face.is_pretrained, module.modules()))
    for inner in [module, *models] if mesh.backend == "distributed" and mesh.size > 1 else ():
        if not private.has_pre_hook(inner, _check_trainer):  # peft and trl call the inner ones directly
            inner.register_forward_pre_hook(_check_trainer, prepend=True)


def _check_trainer(module: nn.Module, args: Any) -> None:
    if not state.tracer and hugging_face.has_trainer():
        hugging_face.refuse_stock_trainer()


def _distribute(by_name: dict[str, torch.Tensor], mesh: Mesh, specs: dict[str, P], src: int | None) -> None:
    """Everything is checked before anything is changed."""
    tensors = {id(x): (name, x) for name, x in reversed(by_name.items())}
    named = dict(reversed(tensors.values()))
    layouts = trees.map_with_specs(
        lambda x, spec: layout_for(x, mesh, spec), named, {name: specs.get(name, P()) for name in named}, "module"
    )
    plain = [(name, x) for name, x in named.items() if not isinstance(x, ShardedTensor)]
    agree.on_tensors(mesh, plain, contents=src is None)
    for name, x in plain:
        if mesh.backend == "abstract" and not x.is_meta and isinstance(x, nn.Parameter):
            raise ShardingError(
                f"{name} has data, and an abstract mesh holds none. Build the model under torch.device('meta')."
            )
    aliases = aliases_among(dict(plain))
    for name, x in named.items():
        request = Request("hp.distribute_module", src=src, agreed=True)
        device = "meta" if mesh.backend == "abstract" else None
        if name in aliases:
            first, order = aliases[name]
            new = named[first].data.permute(order).data
        else:
            new = move(x.detach().to(device), layouts[name], request)
        grad = None if x.grad is None else move(x.grad.detach().to(device), layout_of(new), request)
        if isinstance(x, ShardedTensor):
            x.data = new
        else:
            replace_contents(x, new, name)
        x.grad = grad


def _lay_side_by_side(module: nn.Module, staying: set[int]) -> None:
    """Sibling Linears of one width may share their input. If their weights are adjacent, jit can run them as one.

    `staying` has the ids of those of which the user may hold views.
    """
    owners = collections.Counter(x._value.memory for x in named_tensors(module).values())  # type: ignore[attr-defined]
    for parent in module.modules():
        groups = collections.defaultdict(list)
        for child in parent.children():
            weight: Any = private.parameter_table(child).get("weight") if isinstance(child, nn.Linear) else None
            if weight is not None and weight.is_contiguous() and not weight.is_meta and id(weight) not in staying:
                layout, is_tied = weight._value.layout, owners[weight._value.memory] > 1
                if not is_tied and not layout.home and all(dim.even and dim.size for dim in layout.dims):
                    groups[layout.dtype, layout.dims[1], layout.axes].append(weight)
        for weights in groups.values() if not isinstance(parent, nn.Sequential | nn.ModuleList) else ():
            if len(weights) > 1:
                moved = map(adjacent.side_by_side, zip(*(weight._value.shards for weight in weights)))
                for weight, shards in zip(weights, zip(*moved)):
                    weight.data = wrap(Value(weight._value.operand, shards))


def _allocate(x: Any, mesh: Mesh) -> None:
    value = blank(Operand(x._value.layout, x.stride(), mesh.device), torch.empty(0, device=mesh.device))
    for shard in value.shards:
        shard.fill_(torch.nan if shard.is_floating_point() else 0)  # so that a part left unfilled shows
    x.data = wrap(value)


def _initialise(module: nn.Module, empty: dict[str, Any], init: Callable[[nn.Module], Any], mesh: Mesh) -> None:
    for x in empty.values():
        if x.is_meta:
            _allocate(x, mesh)
    blanks = {name: x._value for name, x in empty.items()}
    waiting = set(map(id, empty.values()))
    with torch.no_grad():
        module.apply(
            lambda inner: (
                init(inner) if not empty or waiting.intersection(map(id, named_tensors(inner).values())) else None
            )
        )
        now: dict[str, Any] = named_tensors(module)
        kept = [name for name, x in empty.items() if now.get(name) is x]
        ours = {name: x for name in kept if (x := empty[name])._value is blanks[name] and x.numel()}
        unfilled = [name for name, x in ours.items() if not x._value.memory.writes or x.isnan().any()]
    if unfilled:
        raise ShardingError(
            f"init left {', '.join(unfilled)} unfilled, in whole or in part. Make it write to each of them."
        )


def _recompute_buffers(module: nn.Module, mesh: Mesh) -> None:
    """No checkpoint has the buffers that a Hugging Face model computes, such as rotary frequencies. It knows how."""
    stored = module.state_dict().keys()
    is_empty = all(x.is_meta for x in module.parameters())  # so that an initialiser has nothing to spoil
    calls: dict[str, list[Callable[[], None]]] = {}  # by a submodule's name: for it, and then for those around it
    initialisers: dict[str, Any] = {}  # likewise: that of the innermost model around it
    for prefix, inner in module.named_modules():
        parent = prefix.rpartition(".")[0]
        if not (
            initialise := initialisers.setdefault(prefix, getattr(inner, "_init_weights", initialisers.get(parent)))
        ):
            continue
        calls[prefix] = [functools.partial(initialise, inner), *(calls.get(parent, ()) if is_empty else ())]
        unfilled = [x for name, x in inner.named_buffers(prefix, recurse=False) if x.is_meta and name not in stored]
        for x in unfilled:
            _allocate(x, mesh)
        for call in calls[prefix]:
            if unfilled:
                with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
                    call()
                unfilled = [x for x in unfilled if not x._value.memory.writes]  # type: ignore[attr-defined]
        for x in unfilled:
            x.data = x.to("meta")


def _check_filled(module: nn.Module, args: Any) -> None:
    if not state.tracer and any(x.is_meta for x in private.own_tensors(module)):
        empty = [name for name, x in named_tensors(module).items() if x.is_meta]
        raise ShardingError(
            f"{', '.join(empty[:5])}{', ...' * (len(empty) > 5)} of this model, built on the meta device, "
            "are still unfilled. "
            "Pass init= to hp.distribute_module, or fill the model with hp.load."
        )


def _reshard_output(mesh: Mesh, spec: Any, name: str, module: nn.Module, args: Any, out: Any) -> Any:
    return place(out, mesh, spec, f"the output of {name or 'the module'}", Request("hp.reshard"), keeps_homes=True)
