"""Whether and when a compiled program is replayed as a CUDA graph.

NCCL needs all ranks to capture a collective together, and then to replay those graphs together. So ranks decide only
at certain counts of calls, and all do what the least able can.
"""

import atexit
import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hp.compat import patches
from hp.compat.private import Op
from hp.graph.executors.capture import Capture, LostMemory, is_lent, span
from hp.graph.executors.host import is_on_host, tensors_of
from hp.graph.program import Exchange, Kernel, Program
from hp.ops.schema import INDEX_PUTS, schema_of
from hp.runtime.agreement import agree
from hp.runtime.backends import distributed

_FIRST_DECISION = 3  # the calls before it tune kernels, connect NCCL, and show which inputs stay put
_LATER = 4  # each further decision comes after this many times the calls
_SHARE_OF_MEMORY = 0.25  # for all graphs together. A program that needs more spends its time in kernels, not launches
# Parts of the names of ops whose CUDA kernels wait for the GPU or copy from the host. Any that this misses fails its
# capture, and the program then runs without a graph.
_WAITING = (
    *("linalg_", "cholesky", "triangular_solve", "lu_unpack", "geqrf", "ormqr", "ctc_loss", "histc"),
    *("_cudnn_rnn", "_fused_moving_avg", "_assert_scalar"),
)
_NOT_WAITING = ("linalg_vector_norm", "linalg_cross")


def _waits_for_the_gpu(kernel: Kernel) -> bool:
    name = schema_of(kernel.target).name
    if name in INDEX_PUTS:  # it first counts the mask's elements
        return any(index and index.dtype in (torch.bool, torch.uint8) for index in kernel.args[1])
    return any(part in name for part in _WAITING) and name not in _NOT_WAITING


def _obstacle_in(kernel: Kernel, device: torch.device) -> str | None:
    if isinstance(kernel.target, Exchange):
        mesh = kernel.target.hops[0].source.mesh
        if mesh.backend == "distributed" and distributed.backend(mesh).library(kernel.reads[0].device) == "gloo":
            return "its collectives run on gloo"
        if mesh.backend == "distributed" and agree.always():
            return "HP_CHECK is set"
    elif not isinstance(kernel.target, Op) or torch.Tag.cudagraph_unsafe in kernel.target.tags:
        return f"{getattr(kernel.target, '__name__', kernel.target)} needs the host at each call"
    elif kernel.target.namespace not in ("aten", "prims", "hp"):  # hp tags any of its own that need the host
        return f"the custom op {kernel.target} may do anything on the host"
    elif _waits_for_the_gpu(kernel):
        return f"{kernel.target} waits for the GPU"
    if stray := next((x for x in tensors_of(kernel) if x.device != device), None):
        return f"{getattr(kernel.target, '__name__', 'a collective')} uses a tensor on {stray.device}"
    return None


def obstacle(program: Program) -> str | None:
    """Why no graph can stand for this rank's program, from which the host's work has been taken."""
    if not program.inputs or all(map(is_on_host, program.inputs)):
        return "it reads nothing on the GPU"
    if any(var.signed for var in program.outputs):
        return "it returns a lazy conjugate or negation"
    device = next(var.device for var in program.inputs if not is_on_host(var))
    return next(filter(None, (_obstacle_in(kernel, device) for kernel in program.kernels)), None)


def _staying(inputs: list[torch.Tensor], before: list[tuple[Any, int]]) -> dict[int, int]:
    """The addresses of the inputs that may be their own homes. The same address alone may be the allocator's doing."""
    stayed = {
        i
        for i, (x, (storage, address)) in enumerate(zip(inputs, before))
        if storage() is x.untyped_storage() and address == x.data_ptr() and x.numel()
    }
    # Homes must not overlap: on another call, one of two such inputs could move and the other stay.
    last, end = -1, 0
    for i in sorted(stayed, key=lambda i: inputs[i].data_ptr()):
        if (addresses := span(inputs[i])).start < end:
            stayed -= {last, i}
        if addresses.stop > end:
            last, end = i, addresses.stop
    return {i: x.data_ptr() for i, x in enumerate(inputs) if i in stayed or is_lent(x)}


class CudaGraph:
    """Calls `run`, which computes `program`, or replays a capture of it. See `Capture` for `first_saved`."""

    def __init__(self, run: Callable[..., Any], program: Program, first_saved: int, can_capture: bool) -> None:
        self.run, self.first_saved, self.can_capture = run, first_saved, can_capture
        self.written, hops = set(program.written_inputs()), [exchange.hops[0] for exchange in program.exchanges]
        self.shared = [hop for hop in hops if distributed.uses_nccl(hop.source.mesh)]
        self.groups: list[Any] = []  # of NCCL's, that the graph uses. The widest is first
        self.capture: Capture | None = None
        self.calls, self.next_decision = itertools.count(1), _FIRST_DECISION
        self.before: list[tuple[Any, int]] = []  # each input's storage and address, at the call before a decision
        self.lock = threading.Lock()

    def __call__(self, inputs: list[torch.Tensor]) -> Any:
        if torch.cuda.is_current_stream_capturing():  # the user's own graph takes it in
            return self.run(inputs)
        with self.lock:
            count = next(self.calls)
            if count == self.next_decision - 1:
                self.before = [(weakref.ref(x.untyped_storage()), x.data_ptr()) for x in inputs]
            elif count == self.next_decision:
                self._decide(inputs)
            if self.capture:
                try:
                    return self._replay(self.capture, inputs)
                except LostMemory:
                    if self.shared:
                        raise
                    self.release()
        return self.run(inputs)

    def _replay(self, capture: Capture, inputs: list[torch.Tensor]) -> Any:
        results = capture(inputs)
        if self.groups:  # NCCL's watchdog can't see into a graph, but it times this, which must wait for the graph
            self.groups[0].allreduce([self.heartbeat]).wait()
        return results

    def _on_each_rank(self, answer: bool) -> list[bool]:
        return distributed.backend(self.shared[0].source.mesh).compare_notes(answer) if self.shared else [answer]

    def _decide(self, inputs: list[torch.Tensor]) -> None:
        """Capture for the first time, or again if on some rank other inputs stay put by now."""
        later, self.next_decision = self.next_decision * _LATER, 0
        if not all(self._on_each_rank(self.can_capture)):
            return
        staying = _staying(inputs, self.before)
        if any(self._on_each_rank(not self.capture or self.capture.addresses != staying)):
            self.release()
            failure = self._try_to_capture(inputs, staying)
            if not all(self._on_each_rank(self.capture is not None)):
                self.release()
                if failure:
                    warnings.warn(f"hp.jit can't capture a CUDA graph, and runs without one: {failure}", stacklevel=1)
                return
        self.next_decision = later

    def _try_to_capture(self, inputs: list[torch.Tensor], staying: dict[int, int]) -> str | None:
        """What went wrong, unless it is only that the graph is too large."""
        device = inputs[0].device
        try:
            capture = Capture(self.run, inputs, staying, self.written, self.first_saved)
        except torch.OutOfMemoryError:
            return None
        except RuntimeError as error:
            return str(error.__context__ or error).partition("\n")[0]
        held = capture.nbytes + sum(other.capture.nbytes for other in _captured if other.capture)
        if held > _SHARE_OF_MEMORY * torch.cuda.get_device_properties(device).total_memory:
            capture.graph.reset()
            return None
        self.capture = capture
        _captured.add(self)
        if self.shared:
            hops = sorted(self.shared, key=lambda hop: -hop.source.mesh.count(hop.axes))
            self.groups = list(dict.fromkeys(distributed.backend(h.source.mesh).group(h.axes, device) for h in hops))
            self.heartbeat = torch.zeros(1, device=device)
            _release_in_time()
        return None

    def release(self) -> None:
        if self.capture:
            self.capture.graph.reset()
        self.capture, self.groups = None, []


_captured: weakref.WeakSet[CudaGraph] = weakref.WeakSet()


def _release(group: Any = None) -> None:
    """The graphs that use `group`, or else any group."""
    for graph in list(_captured):
        if graph.groups and (group is None or group in graph.groups):
            graph.release()


@functools.cache
def _release_in_time() -> None:
    """NCCL ends a group only when no graph uses it, and until then it waits."""
    patches.before_a_group_ends(_release)
    atexit.register(_release)
