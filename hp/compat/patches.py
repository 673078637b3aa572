"""Every change that hp makes to torch, a public function for each. docs/patches.md says when each is made, and why."""

import contextlib
import functools
import importlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hp.compat import private
from hp.compat.private import SHALLOW_COPY, FakeTensor, Op, is_in_thread_state

_C: Any = torch._C
_aten = torch.library.Library("aten", "IMPL")

# Made by `import hp`, for good


def allow_foreach(cls: Any) -> None:
    """Optimizers and gradient clipping take their `_foreach_` path only for the types in two separate lists."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(cls)
    for_clipping.append(cls)


def allow_unpickling(function: Callable[..., Any]) -> None:
    """Let `torch.load` call it, even with `weights_only=True`."""
    torch.serialization.add_safe_globals([function])


def before_optimizer_steps(hook: Callable[..., None]) -> None:
    register_optimizer_step_pre_hook(hook)


def guard_set_data(test: Callable[[torch.Tensor, torch.Tensor], bool]) -> None:
    """Have `x.data = new` ask `test` whether the two are compatible."""
    for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
        _aten.impl(SHALLOW_COPY, test, key)


def around_sync_batch_norm(wrapper: Callable[..., Any]) -> None:
    """Have nn.SyncBatchNorm call `wrapper(apply, *args)` where it would apply its autograd.Function."""
    function: Any = torch.nn.modules._functions.SyncBatchNorm
    function.apply = classmethod(lambda cls, *args: wrapper(super(function, cls).apply, *args))


def around_control_flow(wrapper: Callable[[str, Any, Callable[[], Any]], Any]) -> None:
    """Have `torch.cond` and `torch.while_loop` call `wrapper(name, args, compiled)` where they would compile."""
    utils: Any = torch._higher_order_ops.utils
    names = {"_cond_op_wrapper": "cond", "_while_loop_op_wrapper": "while_loop"}
    original: Any = getattr(utils, "_hop_compile_and_call", None)

    def call(fn: Any, args: Any, kwargs: Any = None) -> Any:
        compiled = functools.partial(original, fn, args, kwargs)
        name = names.get(getattr(fn, "__name__", ""))
        return wrapper(name, args, compiled) if name else compiled()

    @contextlib.contextmanager
    def with_remedy(environment: Any) -> Iterator[Any]:
        try:
            with environment() as backend:
                yield backend
        except Exception as error:
            error.add_note("On hp's sharded tensors, cond and while_loop need torch 2.13. Python's if and while work.")
            raise

    if original:
        utils._hop_compile_and_call = call
    else:  # torch 2.11 compiles in the middle of each function, so all that hp can do is explain the error
        utils.setup_compilation_env = functools.partial(with_remedy, utils.setup_compilation_env)


_FLEX_BODY = """
def {name}(*args, **kwargs):
    if torch.compiler.is_dynamo_compiling():  # it is being traced as part of a larger function
        return _hp_original_{name}(*args, **kwargs)
    result = _hp_ask_{name}(_hp_frame_callback(), args, kwargs, False)
    if result is NotImplemented:
        try:
            return _hp_original_{name}(*args, **kwargs)
        except Exception:
            result = _hp_ask_{name}(_hp_frame_callback(), args, kwargs, True)
            if result is NotImplemented:
                raise
    return result
"""


def before_flex(name: str, instead: Callable[..., Any]) -> None:
    """Have a function of `torch.nn.attention.flex_attention` ask `instead` first, and again if torch's way fails.

    That gets the original, torch.compile's back end or None, the arguments, the keywords, and whether it has failed.
    It returns the result or NotImplemented. The function's code is swapped, since its users may have imported it
    already, or compiled it. The new code runs among its module's globals, so what it needs is put there.
    """
    names = vars(private.flex_attention)
    function = names[name]
    original = private.copy_of(function, names)

    def ask(callback: Any, *call: Any) -> Any:
        result = instead(original, private.compile_backend(callback), *call)
        if result is not NotImplemented:
            private.count_as_compiled()
        return result

    names |= {f"_hp_original_{name}": original, f"_hp_ask_{name}": ask, "_hp_frame_callback": private.frame_callback}
    made: dict[str, Any] = {}
    exec(compile(_FLEX_BODY.format(name=name), "<hp flex>", "exec"), made)
    function.__code__, function.__wrapped__ = made[name].__code__, original
    function.__defaults__ = function.__kwdefaults__ = None
    private.hide_from_compiler(function, with_calls=False)  # so torch.compile starts at the original
    private.hide_from_compiler(ask)


def give_meta_kernel(op: Op, kernel: Callable[..., Any] = lambda *args, **kwargs: None) -> None:
    """Unless torch has one. The default suits an op that only writes, which torch's fakes would run on real zeros."""
    if not _C._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta"):
        _aten.impl(op, kernel, "Meta")


def replace_meta_kernel(op: Op, kernel: Callable[..., Any]) -> None:
    """For an op whose own refuses valid calls. Inductor's front end looks for it in a table of its own."""
    _aten.impl(op, kernel, "Meta", allow_override=True)
    op.py_kernels[_C.DispatchKey.Meta] = kernel
    op._dispatch_cache.clear()


# Made when a GPU first needs them, for good


class _OneThreadEngine(_C._ImperativeEngine):
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return super().run_backward(*args, **kwargs)


@functools.cache
def run_backward_in_calling_thread() -> None:
    """From now on, a GPU's backward runs as a CPU's does, and not in a thread of autograd's.

    Autograd runs the ready node with the highest number first, and each thread numbers its nodes for itself. So with
    nodes from two threads, as after create_graph=True, the order of a rank's collectives would depend on how many
    unrelated ops it had run. Autograd's threads also have no user's line to report.
    """
    torch.autograd.Variable._execution_engine = _OneThreadEngine()


def before_a_group_ends(callback: Callable[[Any], None]) -> None:
    """Call `callback(group)` before a process group is destroyed or aborted, whoever does that."""
    kind: Any = torch.distributed.ProcessGroup

    def preceded(end: Callable[[Any], None]) -> Callable[[Any], None]:
        def method(group: Any) -> None:
            callback(group)
            end(group)

        return method

    kind.shutdown, kind.abort = preceded(kind.shutdown), preceded(kind.abort)


# Made when a model of transformers is first sharded, for good


def before_cache_updates(hook: Callable[[Any, torch.Tensor, torch.Tensor], None]) -> None:
    """Have transformers' caches call `hook(layer, keys, values)` before they add those to one of their layers."""
    cache: Any = importlib.import_module("transformers.cache_utils").Cache
    original = cache.update

    @functools.wraps(original)
    def update(self: Any, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if layer_idx < len(self.layers):
            hook(self.layers[layer_idx], key_states, value_states)
        return original(self, key_states, value_states, layer_idx, *args, **kwargs)

    cache.update = update


def around_experts(wrapper: Callable[[Any, Callable[..., Any]], Callable[..., Any]]) -> None:
    """Have transformers' modules of experts run `wrapper(name, forward)` in place of the forward of that name."""
    registry: Any = importlib.import_module("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS
    original = registry.get_interface
    registry.get_interface = lambda name, default: wrapper(name, original(name, default))


def around_masks(preparing: Callable[..., Any], building: Callable[..., Any]) -> None:
    """Have transformers call each with its own function first, and then that function's arguments."""
    masks: Any = importlib.import_module("transformers.masking_utils")
    prepare, build = masks._preprocess_mask_arguments, masks.sdpa_mask
    masks._preprocess_mask_arguments = lambda *args, **kwargs: preparing(prepare, *args, **kwargs)
    masks.sdpa_mask = functools.wraps(build)(lambda *args, **kwargs: building(build, *args, **kwargs))
    if masks.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is build:
        masks.ALL_MASK_ATTENTION_FUNCTIONS.register("sdpa", masks.sdpa_mask)


# Made for a block, and then undone

_ABSENT = object()
_patches: dict[tuple[int, str], list[Any]] = {}  # by owner and name: how many blocks want it, and what was there
_patching = threading.Lock()


@contextlib.contextmanager
def _attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give a class, module or object an attribute, for as long as any thread is in such a block."""
    key = id(owner), name
    with _patching:
        patch = _patches.setdefault(key, [0, vars(owner).get(name, _ABSENT)])
        patch[0] += 1
        setattr(owner, name, value)
    try:
        yield
    finally:
        with _patching:
            patch[0] -= 1
            if not patch[0]:
                del _patches[key]
                if patch[1] is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, patch[1])


def tolist_as(method: Callable[[torch.Tensor], Any]) -> Any:
    return _attribute(torch.Tensor, "tolist", method)


@contextlib.contextmanager
def around_attributes(kinds: Iterable[type], get: Callable[..., Any], assign: Callable[..., None]) -> Iterator[None]:
    """Have `get(owner, name)` and `assign(owner, name, value)` stand for `owner.name` on objects of these classes."""
    with contextlib.ExitStack() as stack:
        for kind in kinds:
            stack.enter_context(_attribute(kind, "__getattribute__", get))
            stack.enter_context(_attribute(kind, "__setattr__", assign))
        yield


def quiet_fakes() -> Any:
    """Fake tensors log a traceback for each error that they go on to raise."""
    return _attribute(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)


class _Flag(int):
    """True in the threads for which `test` is."""

    test: Callable[[], bool]

    def __bool__(self) -> bool:
        return self.test()

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __ne__(self, other: object) -> bool:
        return bool(self) != other


@contextlib.contextmanager
def compiling(test: Callable[[], bool]) -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true wherever `test()` is: libraries then skip their branches on data."""
    compiler: Any = torch.compiler
    if hasattr(compiler, "_IS_KEY_IN_TLS"):  # newer versions keep the flag for each thread, while a session is open
        is_set = lambda key: test() if key == compiler._IS_COMPILING else is_in_thread_state(key)
        with compiler._session_flags(), _attribute(compiler, "_IS_KEY_IN_TLS", is_set):
            yield
        return
    flag = _Flag(1)
    flag.test = test
    with _attribute(compiler, "_is_compiling_flag", flag):
        yield


@contextlib.contextmanager
def foreach_on_fakes() -> Iterator[None]:
    """Let the stand-in for a plain tensor take the `_foreach_` path, as the tensor itself does."""
    name = "_foreach_supported_types"
    with contextlib.ExitStack() as stack:
        for module in map(importlib.import_module, ("torch.optim.optimizer", "torch.utils._foreach_utils")):
            stack.enter_context(_attribute(module, name, [*getattr(module, name), FakeTensor]))
        yield


def no_recompute_check() -> Any:
    """Checkpointing compares what it recomputes with what it saw: a meta weight's device would not match."""
    name = "_allowed_determinism_checks_to_fns"
    checks = getattr(torch.utils.checkpoint, name)
    return _attribute(torch.utils.checkpoint, name, checks | {"default": checks["none"]})


@contextlib.contextmanager
def constants_on_cpu() -> Iterator[None]:
    """Have `torch.tensor(data, device=...)` make a CPU tensor and then move it, so that a mode can fake the move."""
    before = _C._only_lift_cpu_tensors()
    _C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        _C._set_only_lift_cpu_tensors(before)


_cudnn_was: list[bool] = []  # an entry for each open block, in any thread: the setting that it found


@contextlib.contextmanager
def no_cudnn() -> Iterator[None]:
    """torch has one switch for the whole process, so it stays off until the last thread leaves."""
    with _patching:
        _cudnn_was.append(_C._get_cudnn_enabled())
        _C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        with _patching:
            _C._set_cudnn_enabled(_cudnn_was.pop())


def scalar_atomic_adds() -> contextlib.AbstractContextManager[None]:
    """Inductor's vector code for a CPU scatter that adds on several threads may write to wrong addresses."""
    if torch.__version__ >= "2.16" or torch.get_num_threads() == 1:
        return contextlib.nullcontext()
    cpp: Any = importlib.import_module("torch._inductor.codegen.cpp")
    select = cpp.TilingSelect._select_tiling_indices

    def dims_to_vectorise(self: Any, loops: Any, *args: Any) -> Any:
        blocks = [block for body in cpp._get_loop_body(loops) for block in (body.root_block, *body.subblocks.values())]
        stores = [node for block in blocks for node in block.graph.nodes if node.target == "store"]
        adds = any("atomic_add" in (*node.args, *node.kwargs.values()) for node in stores)
        return [] if adds else select(self, loops, *args)

    return _attribute(cpp.TilingSelect, "_select_tiling_indices", dims_to_vectorise)


_Function: Any = torch.autograd.Function
_APPLIES_IN_CPP = not isinstance(vars(_Function)["apply"], classmethod)


@contextlib.contextmanager
def around_functions(wrapper: Callable[..., Any], on_forward: Callable[..., None]) -> Iterator[None]:
    """Call `wrapper(apply, *args)` for each autograd.Function that is applied in a block. No mode sees those.

    In newer versions, an `apply` that was looked up before the block goes straight to C++, and past the wrapper.
    There, `on_forward(cls, *args)` is called before each Function's forward.
    """
    base: Any = torch.autograd.function._SingleLevelFunction
    apply = classmethod(lambda cls, *args, **kwargs: wrapper(super(base, cls).apply, *args, **kwargs))

    def look_up(cls: Any, name: str) -> Any:
        found = type.__getattribute__(cls, name)

        def forward(*args: Any, **kwargs: Any) -> Any:
            on_forward(cls, *args, **kwargs)
            return found(*args, **kwargs)

        return functools.wraps(found)(forward) if name == "forward" else found

    with contextlib.ExitStack() as stack:
        stack.enter_context(_attribute(base, "apply", apply))
        if _APPLIES_IN_CPP:
            stack.enter_context(_attribute(_Function, "apply", apply))
            stack.enter_context(_attribute(type(_Function), "__getattribute__", look_up))
        yield
