"""A stand-in for NCCL, on gloo. Where NCCL's rules are broken it raises, though the real one might only hang."""

import ctypes
import datetime
import functools
import types

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from tests.fake_cuda import graphs

# ProcessGroup's methods, under the names that various versions have, and the back end's for each.
_METHODS = {
    "allreduce": "allreduce",
    "alltoall_base": "alltoall_base",
    "_allgather_base": "_allgather_base",
    "all_gather_single": "_allgather_base",
    "_reduce_scatter_base": "_reduce_scatter_base",
    "reduce_scatter_single": "_reduce_scatter_base",
}
_library = torch.library.Library("_c10d_functional", "IMPL")
_unwaited = set()


class Nccl(dist.ProcessGroupGloo):
    Options = types.SimpleNamespace
    supports_splitting = False
    everyone = []  # held, or torch would hand them back as plain gloo

    def __init__(self, store, rank, size, options, device=None):
        super().__init__(store, rank, size, options._timeout)
        self.everyone.append(self)
        self.notes, self.is_connected = store, False

    def wait_for_all_to_end(self):
        self.notes.set(f"ending/{self.rank()}", "")
        self.notes.wait([f"ending/{rank}" for rank in range(self.size())], datetime.timedelta(days=1))

    @staticmethod
    def _group_start():
        pass

    _group_end = _group_start


class Work:
    def __init__(self, group):
        self.group = group

    def is_completed(self):
        return True

    def wait(self, timeout=None):
        _unwaited.discard(self)
        return True


def _on_host(x):
    assert x.is_contiguous(), "NCCL takes only dense tensors"
    assert x.device.index == torch.cuda.current_device() or graphs.is_capturing(), "another rank's GPU"
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype)
    return torch.frombuffer((ctypes.c_char * x.nbytes).from_address(x.data_ptr()), dtype=x.dtype).view(x.shape)


def _run(backend, name, args, graph):
    with _disable_current_modes():
        if isinstance(backend, Nccl):
            backend.is_connected = True
            total = torch.tensor([graph is not None], dtype=torch.int64)
            backend.allreduce([total]).wait()
            assert int(total) in (0, backend.size()), "all ranks must replay a graph together"
        getattr(backend, name)(*pytree.tree_map_only(torch.Tensor, _on_host, args)).wait()


def _diverted(method, name):
    def call(group, *args, **kwargs):
        first = pytree.tree_leaves(args)[0]
        if type(first) is not torch.Tensor or not first.is_cuda or dist.Backend.FAKE in group.name().lower():
            return method(group, *args, **kwargs)
        backend, graph, work = group._get_backend(first.device), graphs.capturing(), Work(group)
        if isinstance(backend, Nccl):
            assert all(other.group is group for other in _unwaited), "two groups' collectives are in flight"
            _unwaited.add(work)
        if graph is None:
            _run(backend, name, args, None)
        else:
            assert isinstance(backend, Nccl), "gloo can't be captured"
            graph.work.append(functools.partial(_run, backend, name, args, graph))
            graph.has_nccl = True
        return work

    return call


def _passing(method, name):
    """A send or a receive. It may stay in flight while other groups' collectives run."""

    def call(group, tensors, *args):
        if not tensors[0].is_cuda:
            return method(group, tensors, *args)
        backend = group._get_backend(tensors[0].device)
        assert isinstance(backend, Nccl), "gloo sends from the host only"
        assert not graphs.is_capturing()
        backend.is_connected = True
        with _disable_current_modes():
            work = getattr(backend, name)(list(map(_on_host, tensors)), *args)
        return types.SimpleNamespace(wait=work.wait, tensors=tensors)

    return call


def _all_reduce(x, reduction, name):
    total = x.clone(memory_format=torch.contiguous_format)
    c10d._resolve_process_group(name).allreduce([total]).wait()
    return total


def _shutting_down(shutdown, is_orderly):
    def run(group):
        assert not any(graph.has_nccl for graph in graphs.alive), "NCCL waits for ever for a graph that is alive"
        backend = group._get_backend(torch.device("cuda")) if torch.device("cuda") in group._device_types else None
        if is_orderly and isinstance(backend, Nccl) and backend.is_connected:
            backend.wait_for_all_to_end()
        return shutdown(group)

    return run


def install():
    c10d.ProcessGroupNCCL = c10d.ProcessGroupNCCL2 = Nccl
    c10d._NCCL_AVAILABLE = True
    for name, backends in _METHODS.items():
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _diverted(getattr(dist.ProcessGroup, name), backends))
    for name in ("send", "recv"):
        setattr(dist.ProcessGroup, name, _passing(getattr(dist.ProcessGroup, name), name))
    for name in ("shutdown", "abort"):
        setattr(dist.ProcessGroup, name, _shutting_down(getattr(dist.ProcessGroup, name), name == "shutdown"))
    _library.impl("all_reduce", _all_reduce, "CUDA")
