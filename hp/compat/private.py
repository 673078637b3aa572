"""The private names of torch that hp uses. An upgrade has this file and `patches.py` to check."""

import contextlib
import functools
import operator
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch._ops import OpOverload as Op
from torch._ops import OpOverloadPacket as Packet
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.distributed import distributed_c10d
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as no_modes

from hp.errors import NOT_THE_USERS

__all__ = ["FakeTensor", "FakeTensorMode", "Op", "Packet", "TorchDispatchMode", "no_modes"]

_C: Any = torch._C
_Key = _C.DispatchKey

NEEDS_DATA = (DataDependentOutputException, DynamicOutputShapeException)
NO_META = (UnsupportedOperatorException, NotImplementedError)

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
disabled_torch_function: Any = _C._disabled_torch_function_impl
set_data = _C.TensorBase.data.__set__
tolist = _C.TensorBase.tolist
get_data = _C.TensorBase.data.__get__
get_grad, set_grad = _C.TensorBase.grad.__get__, _C.TensorBase.grad.__set__
set_conj, set_neg = _C._set_conj, _C._set_neg
_META = torch.device("meta")
no_python_dispatch = _C._DisableTorchDispatch
no_torch_function_at_all = _C.DisableTorchFunction
no_torch_function = _C.DisableTorchFunctionSubclass
next_sequence_nr = _C._autograd._get_sequence_nr
current_node = _C._current_autograd_node
current_backward = _C._current_graph_task_id
FIRST = 1 << 62  # a sequence number above all that count ops, as that of an AccumulateGrad is
AccumulateGrad = _C._functions.AccumulateGrad
PythonNode = torch.autograd.function.BackwardCFunction
replay_views: Any = torch.autograd._force_original_view_tracking
no_autocast = _C._DisableAutocast
has_function_mode = _C._is_torch_function_mode_enabled
in_functorch = _C._are_functorch_transforms_active
is_wrapped = _C._functorch.is_functorch_wrapped_tensor
unwrap_once = _C._functorch.get_unwrapped
is_batched = _C._functorch.is_batchedtensor
batch_dim = _C._functorch.maybe_get_bdim
functorch_level = _C._functorch.maybe_current_level
storage_id, all_ops = _C._storage_address, _C._dispatch_get_all_op_names
schema, fast = operator.attrgetter("_schema"), operator.attrgetter("_op")  # the second is an op without a Python frame
default_store, abort_job = distributed_c10d._get_default_store, distributed_c10d._abort_process_group
flatten, unflatten = _C._nn.flatten_dense_tensors, _C._nn.unflatten_dense_tensors  # a list, end to end
PRINT_OPTIONS, print_options = torch._tensor_str.PRINT_OPTS, torch._tensor_str.printoptions

# Autograd hands torch's thread state to its own threads. An entry that is left when a thread ends can deadlock the
# interpreter's exit. torch 2.11 can't drop an entry, and frees the object in it too early, so there Python keeps them.
HAS_THREAD_STATE = hasattr(_C, "_remove_obj_from_tls")
if HAS_THREAD_STATE:
    is_in_thread_state, from_thread_state = _C._is_key_in_tls, _C._get_obj_in_tls
    put_in_thread_state, drop_from_thread_state = _C._stash_obj_in_tls, _C._remove_obj_from_tls
else:
    _entries = threading.local()
    is_in_thread_state, from_thread_state = functools.partial(hasattr, _entries), functools.partial(getattr, _entries)
    put_in_thread_state = functools.partial(setattr, _entries)
    drop_from_thread_state = lambda key: vars(_entries).pop(key, None)


def fake_mode(**options: Any) -> FakeTensorMode:
    """Without torch's cache of results, which is global and grows with each new shape."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, **options)
    mode.cache_enabled = False
    return mode


def before_dispatch(mode: FakeTensorMode, check: Callable[[Any, Any], None]) -> None:
    """Have `check(args, kwargs)` see each op on this mode's tensors."""
    run = weakref.WeakMethod(mode.dispatch)

    def dispatch(op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten.lift_fresh.default:
            check(args, kwargs)
        return run()(op, types, args, kwargs)  # type: ignore[misc]

    vars(mode)["dispatch"] = dispatch


def fake(
    mode: FakeTensorMode,
    shape: Any,
    stride: Any,
    dtype: torch.dtype,
    device: torch.device,
    base: Any = None,
    offset: int = 0,
) -> torch.Tensor:
    """A fake tensor, in new memory or that of `base`. Asking the mode for one takes many times as long."""
    with no_python_dispatch(), no_torch_function_at_all():
        if base is None:
            meta = torch.empty_strided(shape, stride, dtype=dtype, device=_META)
        else:
            meta = torch.empty(0, dtype=dtype, device=_META).set_(base.untyped_storage(), offset, shape, stride)
        fields = vars(mode).setdefault("_hp_fields", {})  # by device: the attributes that the constructor gives
        if device not in fields:
            fields[device] = dict(vars(FakeTensor(mode, meta, device)))
        new = torch.Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device)
        _C._set_warn_deprecated_on_mutable_data_ptr(new)
    vars(new).update(fields[device])
    return new


def is_ordinary(fake: Any) -> bool:
    """Whether `fake()` could have made it: its values are unknown, and it is no lazy zero of forward-mode AD's."""
    return fake.constant is None and not fake._is_zerotensor()


def hide_from_compiler(function: Any, with_calls: bool = True) -> None:
    """Have torch.compile run the function as it is, and by default all that it calls."""
    frames = _C._dynamo.eval_frame
    calls = frames._FrameAction.SKIP if with_calls else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, calls))


def is_under_torch_compile() -> bool:
    return _C._dynamo.eval_frame.get_eval_frame_callback() is not None


class QuickMode(TorchDispatchMode):
    """A mode that torch.compile leaves alone, without the wrapper that torch would put around each of its calls."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        if "__torch_dispatch__" in vars(cls):
            hide_from_compiler(cls.__torch_dispatch__)
        return False

    def again(self, run: Callable[..., Any], *args: Any) -> Any:
        """From inside `__torch_dispatch__`: call `run`, and see its ops too."""
        _C._push_on_torch_dispatch_stack(self)
        try:
            return run(*args)
        finally:
            _C._pop_torch_dispatch_stack(None)


def canonical(op: Op) -> Op:
    """A custom op that is defined again, as in a notebook, gets a second object when the old definition is freed."""
    definition = torch._library.custom_ops.OPDEFS.get(op._name)
    return definition._opoverload if definition else op


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def sequence_nr(node: Any) -> int:
    return node._sequence_nr()


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def has_kernel(op: Op) -> bool:
    return _C._dispatch_has_kernel(op.name())


def has_cpu_kernel(op: Op) -> bool:
    return has_kernel(op) and _C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")


@functools.lru_cache(maxsize=8192)
def _is_composite_aten(op: Op) -> bool:
    return _is_composite(op)


def is_composite(op: Op) -> bool:
    """Whether torch itself defines the op by other ops. Such ops reach dispatch only where autograd is off."""
    return _is_composite_aten(op) if op.namespace == "aten" else _is_composite(op)  # a user's may gain kernels


def _is_composite(op: Op) -> bool:
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    return (
        has_kernel(op) and has("CompositeImplicitAutograd") and not has("CPU") and not has("CompositeExplicitAutograd")
    )


def run_composite(op: Op, *args: Any, **kwargs: Any) -> Any:
    """The C++ definition. `op.decompose` prefers Python ones, which draw other random numbers."""
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def decompositions(core: bool) -> Any:
    from torch import _decomp

    return _decomp.core_aten_decompositions() if core else _decomp.decomposition_table


_ABOVE = _C.DispatchKeySet(_Key.ADInplaceOrView)
for _name in ("AutogradFunctionality", "AutogradOther", "AutocastCPU", "AutocastCUDA"):
    _ABOVE = _ABOVE | _C.DispatchKeySet(getattr(_Key, _name))


class below_autograd:
    """Run as a kernel does: unseen by autograd, autocast and torch.func, whose wrappers must never become shards."""

    def __enter__(self) -> None:
        self.guards = (_C._DisableFuncTorch(), _C._ExcludeDispatchKeyGuard(_ABOVE), _C.DisableTorchFunction())
        for guard in self.guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self.guards):
            guard.__exit__(*error)


@contextlib.contextmanager
def lazy_signs() -> Iterator[None]:
    """Dispatch turns off the keys that honour `conj()` and `neg` views, on which complex kernels rely."""
    with _C._SetExcludeDispatchKeyGuard(_Key.Conjugate, False), _C._SetExcludeDispatchKeyGuard(_Key.Negative, False):
        yield


def has_hook(tensor: torch.Tensor, mark: str) -> bool:
    return any(hasattr(hook, mark) for hook in (tensor._backward_hooks or {}).values())


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    return [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]


def has_hooks_after_accumulation(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: Any) -> bool:
    """Besides hp's own."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    own = [vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post")]
    return any(own) or len(_global_optimizer_pre_hooks) > 1 or bool(_global_optimizer_post_hooks)


def is_asserting() -> bool:
    """Whether the caller runs for `torch._check_tensor_all`, with which libraries check data while they are traced."""
    code = torch._check_tensor_all_with.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


SCALERS_OVERFLOW_CHECK = "_maybe_opt_step"  # a method, which steps the optimizer unless a gradient has overflowed


def start_scaling(scaler: Any, device: torch.device) -> None:
    if scaler._enabled and scaler._scale is None:
        with no_modes(), no_torch_function_at_all():
            scaler._lazy_init_scale_growth_tracker(device)


def in_vmap() -> bool:
    return any(level.key() == _C._functorch.TransformType.Vmap for level in _C._functorch.get_interpreter_stack() or ())


def has_hooks(module: torch.nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def has_pre_hook(module: torch.nn.Module, hook: Any) -> bool:
    return hook in module._forward_pre_hooks.values()


def children(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Unlike `named_children`, with a child under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def set_parameter_table(module: torch.nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers themselves, even where mixed precision shows casts."""
    tables = (table for inner in module.modules() for table in (inner._parameters, inner._buffers))
    return list({id(x): x for table in tables for x in table.values() if x is not None}.values())


def remove_hooks(module: torch.nn.Module, test: Callable[[Any], bool]) -> None:
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if test(hook)]:
            for marked in (table, module._forward_pre_hooks_with_kwargs, module._forward_hooks_always_called):
                marked.pop(key, None)  # type: ignore[attr-defined]


def after_backward(callback: Callable[[], None]) -> None:
    """Call it at the end of the backward pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def release_saved(ctx: Any) -> None:
    """Unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def run_first(node: Any) -> None:
    """Have autograd run the node as soon as its gradients are there."""
    node._set_sequence_nr(FIRST)


def will_accumulate(node: Any) -> bool:
    """For a leaf's node: whether the backward that is running adds to `.grad`, as `autograd.grad` doesn't."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:
        return False


def is_in_a_backward_hook() -> bool:
    """Whether code that is neither hp's nor torch's runs inside a backward pass."""
    is_foreign = False
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
            return is_foreign
        is_foreign |= not frame.f_code.co_filename.startswith(NOT_THE_USERS)
    return False


def has_saved_tensor_hooks() -> bool:
    """As inside an activation checkpoint."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_checkpointing() -> bool:
    """Inside a checkpoint with use_reentrant=False, or its recomputation."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == torch.utils.checkpoint.__name__


def run_last(module: torch.nn.Module, hook: Any) -> None:
    """One of its forward hooks."""
    hooks: Any = module._forward_hooks
    if next(reversed(hooks.values())) is not hook:
        hooks.move_to_end(next(key for key, other in hooks.items() if other is hook))


# torch 2.13 renamed these two, and warns of the old names.
all_gather = getattr(torch.distributed, "all_gather_single", torch.distributed.all_gather_into_tensor)
reduce_scatter = getattr(torch.distributed, "reduce_scatter_single", torch.distributed.reduce_scatter_tensor)
# Newer versions connect NCCL when the job starts, and not at its first collective on a GPU.
NCCL_CONNECTS_AT_ONCE = hasattr(distributed_c10d, "_nccl2_device")
is_forked_from_cuda = torch.cuda._is_in_bad_fork


def forget_cublas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


def abandon_pool(device: torch.device, pool: Any) -> None:
    """After a failed capture. Some versions of torch leave the allocator sending the stream's memory to the pool."""
    with contextlib.suppress(RuntimeError):  # others have ended that themselves
        _C._cuda_endAllocateToPool(device.index, pool)


@functools.cache
def knows_cuda() -> bool:
    """Whether torch has CUDA's device guard. Without it, autograd ends the process at a CUDA tensor, even a fake."""
    try:
        torch.Event("cuda")  # which touches no GPU until it is recorded
    except RuntimeError:
        return False
    return True


def set_versions(tensors: list[torch.Tensor], versions: list[int]) -> None:
    with no_torch_function_at_all():
        pairs = [pair for pair in zip(tensors, versions) if not pair[0].is_inference()]
    _C._autograd._unsafe_set_version_counter([x for x, _ in pairs], [count for _, count in pairs])


@contextlib.contextmanager
def as_they_were(tensors: list[torch.Tensor], versions: list[int]) -> Iterator[None]:
    """Let an old graph be walked again: without the tensors' hooks, and as if they had not been written since."""
    now = list(map(version, tensors))
    hooks = [(table, dict(table)) for tensor in tensors if (table := tensor._backward_hooks)]
    set_versions(tensors, versions)
    for table, _ in hooks:
        table.clear()
    try:
        yield
    finally:
        set_versions(tensors, now)
        for table, before in hooks:
            table.update(before)


def bindings(name: str) -> list[Any]:
    """torch's Python functions of this name, which are quicker to call than `torch.ops`."""
    spaces = (_C.TensorBase, _C._VariableFunctions, _C._nn, _C._linalg, _C._special, _C._fft)
    return [found for space in spaces if callable(found := getattr(space, name, None))]


def inductor(
    graph: torch.fx.GraphModule,
    examples: list[torch.Tensor],
    last_pass: Callable[[torch.fx.Graph], None],
    keeps_order: bool,
) -> Callable[..., Any]:
    """`last_pass` may change the graph after Inductor's own passes, just before it turns ops into writes in place.

    keeps_order: Inductor doesn't move an op to just before its reader, which would undo the overlap of collectives.
    """
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class LastPass(CustomGraphPass):
        __call__ = staticmethod(last_pass)  # type: ignore[assignment]

        def uuid(self) -> bytes:  # for Inductor's caches
            return get_hash_for_files((__file__, last_pass.__code__.co_filename))

    config = {"fallback_random": True, "post_grad_custom_post_pass": LastPass()}
    if keeps_order:
        config |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    return compile_fx(graph, examples, config_patches=config)  # type: ignore[return-value]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_internal(func: Any) -> bool:
    """Whether a call that a torch function mode sees is torch.func's own plumbing."""
    return getattr(func, "__name__", "") in ("_add_batch_dim", "_remove_batch_dim", "_unpack_dual", "_make_dual")


SHALLOW_COPY = torch.ops.aten._has_compatible_shallow_copy_type.default
can_set_data = functools.partial(run_composite, SHALLOW_COPY)


def storage_info(file: str, offset: int, length: int) -> Any:
    """Where torch.distributed.checkpoint finds a record."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def is_held(tensor: Any) -> bool:
    """Whether anything but Python names holds it, such as a graph or a view."""
    return tensor._use_count() > 1


def swap(tensor: Any, new: Any) -> None:
    """Exchange the contents and types of two tensors. `tensor` keeps its identity, its hooks and its weak references.

    Graphs and views that held `tensor` hold `new` afterwards, which is why `torch.utils.swap_tensors` refuses them.
    """
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch.clear_autocast_cache()  # it refers to weights in a way that torch won't swap
    _C._swap_tensor_impl(tensor, new)
    tensor.__class__, new.__class__ = new.__class__, tensor.__class__
    tensor.__dict__, new.__dict__ = new.__dict__, tensor.__dict__
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]


@contextlib.contextmanager
def swapped(tensor: Any, new: Any) -> Iterator[None]:
    """In the block, `tensor` has the contents of `new`, and no hooks."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks

    def trade() -> None:
        if tensor._backward_hooks is not None:
            tensor._backward_hooks = None
        if tensor._post_accumulate_grad_hooks is not None:
            tensor._post_accumulate_grad_hooks = None
        swap(tensor, new)

    trade()
    try:
        yield
    finally:
        trade()
        if hooks[0] is not None:
            tensor._backward_hooks = hooks[0]
        if hooks[1] is not None:
            tensor._post_accumulate_grad_hooks = hooks[1]


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    """Hide a block from an enclosing activation checkpoint."""
    outer = []
    while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
        outer.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(outer):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


pack_padded, pad_packed = torch._pack_padded_sequence, torch._pad_packed_sequence
pytree = torch.utils._pytree
function_modes = torch.overrides._get_current_function_mode_stack
dispatch_modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack


def compiler_error() -> type[Exception]:
    """The base of what torch.compile raises for code that it can't trace. Importing it is slow."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


flatten_rnn_weights = torch._cudnn_rnn_flatten_weight


@contextlib.contextmanager
def no_cast_cache() -> Iterator[None]:
    """Autocast's cached weights would be traced as constants, and traced ones would leak out."""
    before = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(before)


def is_from_reentrant_checkpoint(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code is torch.utils.checkpoint.CheckpointFunction.backward.__code__


def is_from_a_collective(error: Exception) -> bool:
    """Whether one of torch's functional collectives raised it. gloo's errors have no type of their own."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(op := frame.f_locals.get("self"), Op) and op.namespace == "_c10d_functional"


def compile_backend(callback: Any) -> Any:
    """That of the torch.compile which set this `frame_callback()`, or None."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback or None


frame_callback = _C._dynamo.eval_frame.get_eval_frame_callback


def count_as_compiled() -> None:
    """In newer versions, torch.compile with fullgraph=True raises after a call in which it has compiled nothing."""
    swap = getattr(_C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if swap and swap(-1) >= 0:
        swap(1)


@contextlib.contextmanager
def above_dispatch() -> Iterator[None]:
    """Inside an op's kernel: run as a user's code does, with autograd, vmap and torch functions, but no autocast."""
    included = _C.DispatchKeySet(_Key.BackendSelect) | _C.DispatchKeySet(_Key.ADInplaceOrView)
    excluded = _C.DispatchKeySet(_Key.AutocastCPU)
    for name in dir(_Key):
        if name.startswith("Autocast"):
            excluded = excluded | _C.DispatchKeySet(getattr(_Key, name))
    with no_modes(), _C._ForceDispatchKeyGuard(included, excluded), _C._EnableTorchFunction():
        yield


flex_op: Any = torch._higher_order_ops.flex_attention
vmap_for_mods: Any = flex_attention._vmap_for_bhqkv


def flex_attention_around(function: Any, op: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of torch's `flex_attention` that checks its arguments as ever, and then calls `op` without compiling."""
    names = function.__globals__ | {"flex_attention_hop": op, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True}
    names["setup_compilation_env"] = contextlib.nullcontext
    return copy_of(function, names)


def copy_of(function: Any, names: dict[str, Any]) -> Any:
    """The function with these globals."""
    new = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)
    new.__kwdefaults__, new.__annotations__ = function.__kwdefaults__, function.__annotations__
    return new


def indexing_for_mods() -> Any:
    """A mode in which vmap can index a tensor with a scalar that it maps over."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def with_static_dims(x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """Have torch.compile specialise on these sizes."""
    torch._dynamo.mark_static(x, list(dims))
    return x
