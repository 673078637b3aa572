"""The `.grad` of tensors from outside, while a step is traced. It is an input if it is read, and an output if set."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from hp.compat import private
from hp.graph.stand_ins import StandIns
from hp.runtime.tensor import ShardedTensor, wrap


@dataclasses.dataclass
class Owner:
    """A tensor whose `.grad` the function uses."""

    traced: torch.Tensor  # an argument's stand-in, or a captured tensor itself
    before: torch.Tensor | None  # the real gradient
    is_read: bool  # before it was first assigned
    stand_in: torch.Tensor | None  # for the real gradient, if that is read
    first_value: Any  # what that stood for at first: its value, or itself if it is plain
    installed: Any  # the gradient and its value, as a replay has them at the end of the last stretch


class Change(NamedTuple):
    owner: torch.Tensor
    grad: torch.Tensor | None
    kept: Any  # if the gradient stays the same object and only takes these shards: that object, and its old value


def users_hooks(x: torch.Tensor) -> list[Any]:
    return [hook for hook in private.gradient_hooks(x) if not hasattr(hook, "keeps_layout")]


def _now(grad: torch.Tensor | None) -> tuple[Any, Any]:
    return grad, getattr(grad, "_value", None)


class Grads:
    def __init__(self, stand_ins: StandIns, give_up: Callable[[str], NoReturn]) -> None:
        self.stand_ins, self.give_up = stand_ins, give_up
        self.owners: dict[int, Owner] = {}  # by the id of what is traced
        self.named: dict[int, torch.Tensor] = {}  # the real arguments that the function reaches in another way too
        self.taken: set[int] = set()  # the ids of leaves whose gradient a pipeline takes before it is stored
        self.has_run_backward, self.reads = False, 0  # how often a `.grad` has been read
        self._first_node = private.next_sequence_nr()
        self._stand_in: dict[int, torch.Tensor] = {}  # by the id of a real argument
        self._real: dict[int, torch.Tensor] = {}  # and back
        self._spent: set[Any] = set()  # autograd's nodes that have let go of what they saved

    def know_arguments(self, real: Sequence[torch.Tensor], traced: Sequence[torch.Tensor]) -> None:
        self._stand_in, self._real = dict(zip(map(id, real), traced)), dict(zip(map(id, traced), real))

    def use(self, x: torch.Tensor, reads: bool = True) -> torch.Tensor:
        """The function is about to read or assign `x.grad`. Gives the tensor that has it in the trace."""
        self.reads += reads
        if id(x) in self._stand_in:
            self.named[id(x)], x = x, self._stand_in[id(x)]
        if id(x) not in self.owners:
            with private.no_torch_function_at_all():
                self.owners[id(x)] = self._owner(x, self._real.get(id(x), x), reads)
        return x

    def _owner(self, x: torch.Tensor, real: torch.Tensor, reads: bool) -> Owner:
        if not real.is_leaf or (self.stand_ins.owns(real) and id(real) not in self.stand_ins.captured):
            self.give_up("uses the .grad of a tensor from outside that is no leaf")
        self.stand_ins.adopt(x)
        grad, stand_in = real.grad, None
        if reads and grad is not None:
            if grad.requires_grad or grad.layout != torch.strided:
                self.give_up("uses a gradient from outside that is sparse or requires grad")
            stand_in = self.stand_ins.of(grad)
            vars(stand_in)["is_argument"] = True
        x.grad = stand_in
        return Owner(x, grad, reads, stand_in, getattr(stand_in, "_value", stand_in), _now(stand_in) if reads else None)

    def leaves_behind(self, roots: Iterable[Any]) -> list[torch.Tensor]:
        """Those from outside that these nodes lead to. No op need have used one, as in a straight-through estimator."""
        leaves = []
        for node in behind(roots):
            if type(node) is private.AccumulateGrad and self.stand_ins.is_input(node.variable):
                leaves.append(node.variable)
            elif private.sequence_nr(node) < self._first_node:
                self.give_up("uses a tensor from outside that requires grad and is no leaf")
        return leaves

    def before_backward(self, roots: Sequence[Any], retains: bool) -> None:
        """`roots` are the tensors or edges that it starts from."""
        with private.no_torch_function_at_all():
            nodes = [x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in roots]
            passed = list(behind(nodes))
            leaves = [x for x in roots if isinstance(x, torch.Tensor) and x.is_leaf and self.stand_ins.is_input(x)]
            leaves += self.leaves_behind(nodes)
            # A reentrant checkpoint hides its graph.
            leaves += [x for x, _ in self.stand_ins.captured.values() if x.requires_grad and x.is_leaf]
            given = [x for x in self._real.values() if x.requires_grad and x.is_leaf]
            if any(x.grad_fn in passed for x in self._stand_in.values() if x.grad_fn):
                self.give_up("calls .backward() through an argument that is no leaf")
            if any(map(users_hooks, given)) or any(id(x) in self._stand_in for x in leaves):
                self.give_up("calls .backward(), and has an argument with a hook, or one that it also holds")
        for x in (*leaves, *(self._stand_in[id(x)] for x in given)):
            self.use(x)
        self.has_run_backward = True
        if not retains:
            self._spent.update(node for node in passed if type(node) is not private.AccumulateGrad)

    def check_expected(self, leaf: torch.Tensor) -> None:
        """Autograd is about to store a gradient."""
        if self.stand_ins.is_input(leaf) and id(leaf) not in self.owners and id(leaf) not in self.taken:
            self.give_up("gives a tensor from outside a gradient in a backward pass inside another")

    def is_spent(self, x: torch.Tensor) -> bool:
        """Whether a gradient of `x` would go through a graph that backward has freed."""
        return any(node in self._spent for node in behind([x.grad_fn]))

    def changes(self) -> list[Change]:
        """Since the last call."""
        found = []
        for owner in self.owners.values():
            with private.no_torch_function_at_all():
                grad, value = now = _now(owner.traced.grad)
                if grad is not None and grad.requires_grad:
                    self.give_up("leaves a .grad that requires grad, as create_graph=True does")
            is_same = owner.installed is not None and grad is owner.installed[0]
            if not is_same or value is not owner.installed[1]:
                found.append(Change(owner.traced, *((wrap(value), owner.installed) if is_same else (grad, None))))
            if isinstance(grad, ShardedTensor) and value.memory.link:
                self.give_up("makes a .grad of a view that is not local")
            owner.installed = now
        return found

    def put_back(self) -> None:
        with private.no_torch_function_at_all():
            for owner in self.owners.values():
                owner.traced.grad = None if id(owner.traced) in self._real else owner.before
        for table in (self.owners, self._stand_in, self._real, self._spent):
            table.clear()


def behind(roots: Iterable[Any]) -> Iterable[Any]:
    seen, rest = {None}, list(roots)
    while rest:
        if (node := rest.pop()) not in seen:
            seen.add(node)
            yield node
            rest += (child for child, _ in node.next_functions)
