"""A hypothesis strategy for whole programs: views, writes, reductions, reshards, draws and gradients, mixed.

A program is Python source. It is drafted a line at a time on plain tensors, and a line that torch refuses is dropped.
To draw another op, add its text to one of the tables below.
"""

import dataclasses
import string
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import hp
from hp.runtime.value import plain_operand
from hp.testing import layouts, meshes, specs
from hp.testing.laws import placed

# In the tables, {a} is the tensor that a line is about, {d} one of its dims and {i} an index along that dim.
# {twin} has its shape, {b} and {c} broadcast to it, {row} is as long as its last dim, {matrix} can multiply it,
# and {spec} fits it.
# Thresholds are odd numbers, so that no rounding error decides which side of one a value is on.
VIEWS = [
    "{a}.select({d}, {i})",
    "{a}.narrow({d}, {i}, 1)",
    "{a}[1:]",
    "{a}[..., ::2]",
    "{a}.transpose(0, {d})",
    "{a}.reshape(-1)",
    "{a}.reshape(2, -1)",
    "{a}.unsqueeze({d})",
    "{a}.squeeze()",
    "{a}.diagonal()",
    "{a}.unfold({d}, 2, 2)",
    "{a}.expand(2, *{a}.shape)",
    "{a}.chunk(2, {d})[-1]",
    "{a}.detach()",
    "{a}.contiguous()",
]
ARITHMETIC = [
    "{a} * 0.5",
    "-{a}",
    "{a} + {b}",
    "{a} - {b}",
    "{a} * {b}",
    "{a}.clone()",
    "{a}.tanh()",
    "torch.where({b} > 0.137, {a}, {c})",
    "torch.cat([{a}, {a} + {b}], {d})",
    "torch.stack([{a}, {a}], {d})",
    "{a}.flip({d})",
    "{a}.roll(1, {d})",
    "{a}.cumsum({d})",
    "{a}.softmax({d})",
    "{a}[[0, -1, 0]]",
    "F.layer_norm({a}, {row}.shape, {row}, eps=0.5)",
    "torch._foreach_mul([{b}, {a}], 0.5)[1]",
]
REDUCTIONS = [
    "{a}.sum({d})",
    "{a} @ {matrix}",
    "{a} @ {row}",
    "{a}.sum()",
    "{a}.mean({d}, keepdim=True)",
    "{a}.detach().amax({d})",
    "{a}.logsumexp({d})",
    "torch.stack(torch._foreach_norm([{a}.detach(), {b}.detach()]))",
]
RESHARDS = ["resharded({a}, {spec})", "gathered({a})", "inside({spec}, torch.tanh)({a})"]
DRAWS = ["{a} * torch.rand_like({a})", "F.dropout({a}, 0.4)", "{a} + torch.randn({a}.shape, dtype={a}.dtype)"]
GRADIENTS = ["torch.autograd.grad({a}.sin().sum(), {leaf}, retain_graph=True)[0].clone()"]
LINEAR_WRITES = ["{a}.mul_(0.5)", "{a}.neg_()", "{a}.add_({b})", "{a}.sub_({twin}, alpha=2)"]  # a sum may stay pending
WRITES = [
    "{a}.mul_({b})",
    "{a}.add_(1)",
    "{a}.tanh_()",
    "{a}.clamp_(min=-0.137)",
    "{a}.copy_({b})",
    "{a}.masked_fill_({b} > 0.137, 2)",
    "{a}[-1] = 3",
    "{a}[[0]] *= 2",
    "{a}[..., :] = {row}",
    "torch.add({twin}, {b}, out={a})",
    "{a}.uniform_()",
    "inside({spec}, torch.Tensor.neg_)({a})",
]
LIST_WRITES = [  # {other} is any tensor that may be written
    "torch._foreach_mul_([{a}], 1.5)",
    "torch._foreach_mul_([{a}, {other}], 0.5)",
    "torch._foreach_add_([{a}], [{b}])",
    "torch._foreach_addcmul_([{a}], [{b}], [{c}], value=0.5)",
    "torch._foreach_copy_([{a}.detach()], [{b}.detach()])",
]
BACKWARD = ["{a}.sin().sum().backward(retain_graph=True)"]

KINDS = [ARITHMETIC, VIEWS, LINEAR_WRITES, WRITES, REDUCTIONS] * 2 + [LIST_WRITES, RESHARDS, DRAWS, GRADIENTS]
SIZES = [4, 2, 3, 6, 1, 5]
MOST_INPUTS, MOST_LINES, MOST_ELEMENTS = 6, 12, 300
LARGEST = 100  # of any value, so that rounding errors stay far below the tests' tolerance


class Input(NamedTuple):
    shape: tuple[int, ...]
    layout: hp.Layout | None  # None for a plain tensor
    role: str  # "data", or to need a gradient, "leaf" or "activation"
    turned: bool  # its dims lie in memory in reverse order

    def make(self, generator, sharded):
        """The argument, and the leaf that gets its gradient."""
        x = torch.randn(self.shape[::-1] if self.turned else self.shape, dtype=torch.float64, generator=generator)
        x = x.permute(tuple(reversed(range(x.ndim)))).clone() if self.turned else x
        leaf = (placed(x, self.layout) if sharded and self.layout else x).requires_grad_(self.role != "data")
        return leaf.clone() if self.role == "activation" else leaf, leaf


def namespace(mesh):
    """The names that a program may use. Without a mesh, they do what the hp functions stand for in plain torch."""
    copy = lambda x: x.clone(memory_format=torch.contiguous_format)
    names = {"torch": torch, "F": F} | {name: getattr(hp, name) for name in ("P", "Ragged", "Factored", "Interleaved")}
    return names | {
        "resharded": lambda x, spec: copy(hp.distribute(x, mesh, spec) if mesh else x),
        "gathered": lambda x: copy(hp.gather(x) if mesh else x),
        "inside": lambda spec, fn: hp.shard(mesh, spec, None)(fn) if mesh else fn,
    }


@dataclasses.dataclass(frozen=True)
class Program:
    mesh: hp.Mesh
    inputs: tuple[Input, ...]
    lines: tuple[str, ...]
    results: tuple[str, ...]
    in_shard: bool  # it runs inside `hp.shard`, where a 0-d tensor may stay pending

    @property
    def source(self):
        head = f"def program({', '.join(f'x{k}' for k in range(len(self.inputs)))}):"
        return "\n    ".join([head, "calls.append(1)", *self.lines, f"return [{', '.join(self.results)}]"])

    def function(self, sharded, calls):
        """The program as a function, which adds an item to `calls` whenever its Python runs."""
        names = namespace(self.mesh if sharded else None) | {"calls": calls}
        exec(self.source, names)
        return hp.shard(self.mesh, None, None)(names["program"]) if sharded and self.in_shard else names["program"]

    def _repr_pretty_(self, printer, cycle):
        inputs = (f"# x{k}: {x}" for k, x in enumerate(self.inputs))
        printer.text("\n".join(["", f"# {self.mesh}, in_shard={self.in_shard}", *inputs, self.source]))


def memory(x):
    """The same for plain tensors that are aliases."""
    return x.untyped_storage().data_ptr()


def is_writable(x):
    """torch leaves a write undefined where the elements share memory."""
    return not plain_operand(hp.Mesh((1,), ("x",), backend="abstract"), x.shape, x.stride(), x.dtype, x.device).overlaps


class Draft:
    """A program in the making, with the plain tensors that it has made so far."""

    def __init__(self, draw, mesh):
        self.draw, self.mesh, self.inputs, self.lines, self.tensors = draw, mesh, [], [], {}
        self.subject = "x0"  # what the last line was about

    def pick(self, options):
        return self.draw(st.sampled_from(list(options)))

    def new_input(self, shape):
        kind = self.pick(["any layout", "any layout", "pending sum", "pending sum", "plain"])
        layout = None if kind == "plain" else self.draw(layouts(self.mesh, shape, torch.float64))
        if kind == "pending sum":
            axis = self.pick(self.mesh.axis_names)
            layout = layout.reduced.without([axis]).replace(pending={axis: "sum"})
        role = self.pick(["data", "data", "leaf", "activation"])
        self.inputs.append(Input(tuple(shape), layout, role, self.pick([False, False, True])))
        name = f"x{len(self.inputs) - 1}"
        self.tensors[name] = self.inputs[-1].make(torch.Generator(), sharded=False)[0]
        return name

    def operand(self, shapes, written):
        """A tensor of one of these shapes, old or new. One that partly overlaps what is `written` is copied first."""
        fitting = [name for name, x in self.tensors.items() if x.shape in shapes]
        if not fitting or (len(self.inputs) < MOST_INPUTS and self.pick([False, False, True])):
            return self.new_input(self.pick(shapes))
        name = self.pick(fitting)
        x = self.tensors[name]
        return f"{name}.clone()" if written is not None and x is not written and memory(x) == memory(written) else name

    def line(self, kinds):
        table = self.pick(kinds)
        text, writes = self.pick(table), table in (LINEAR_WRITES, WRITES, LIST_WRITES)
        names = [name for name, x in reversed(self.tensors.items()) if not writes or is_writable(x)]
        # Faults need several lines about one tensor and its aliases, so most lines stay near the last.
        near = [name for name in (self.subject, names[0]) if name in names]
        name = self.subject = self.pick(self.pick([near, near, names]))
        a = self.tensors[name]
        shape, written = tuple(a.shape), a if writes else None
        d = self.pick(range(max(a.ndim, 1)))
        leaves = [f"x{k}" for k, x in enumerate(self.inputs) if x.role == "leaf"]
        broadcasting = lambda: self.operand([shape, shape, shape[1:]], written)
        blanks = {
            "a": lambda: name,
            "d": lambda: d,
            "i": lambda: self.pick(range(shape[d] if shape else 1)),
            "b": broadcasting,
            "c": broadcasting,
            "twin": lambda: self.operand([shape], written),
            "row": lambda: self.operand([shape[-1:]], written),
            "matrix": lambda: self.operand([(*shape[-1:], size) for size in SIZES], written),
            "spec": lambda: self.draw(specs(self.mesh, shape)),
            "leaf": lambda: self.pick(leaves or [name]),
            "other": lambda: self.pick(names),
        }
        wanted = dict.fromkeys(field for _, field, _, _ in string.Formatter().parse(text) if field)
        text = text.format(**{field: blanks[field]() for field in wanted})
        if writes and a.requires_grad and (a.is_leaf or self.pick([False, False, True])):
            return f"with torch.no_grad(): {text}"
        return text if writes or table is BACKWARD else f"t{len(self.lines)} = {text}"

    def run(self, lines):
        """The tensors after these lines, or None if torch refuses them or they make one that is of no use."""
        generator, names = torch.Generator(), namespace(None)
        tensors = {f"x{k}": x.make(generator, sharded=False)[0] for k, x in enumerate(self.inputs)}
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                exec("\n".join(lines), names, tensors)
            fine = all(0 < x.numel() <= MOST_ELEMENTS and x.abs().max() < LARGEST for x in tensors.values())
        except (RuntimeError, IndexError, ValueError):
            return None
        return tensors if fine else None

    def add(self, line):
        if tensors := self.run([*self.lines, line]):
            self.lines.append(line)
            self.tensors = tensors


@st.composite
def programs(draw, backward=True):
    """Programs on drawn meshes. With `backward`, they may call `.backward()` half-way."""
    draft = Draft(draw, draw(meshes()))
    draft.new_input([draft.pick(SIZES) for _ in range(draft.pick([2, 1, 3, 2]))])
    for _ in range(MOST_LINES):
        if draft.pick([False] + [True] * 5):  # so that shrinking can drop any one line
            draft.add(draft.line([*KINDS, BACKWARD] if backward else KINDS))
    names = [name for name in draft.tensors if name.startswith("t")] or ["x0"]
    if draft.pick([False, False, True]):  # the others are then dead code to jit
        names = draw(st.lists(st.sampled_from(names), min_size=1, max_size=3))
    results = names if draft.pick([False, False, True]) else [f"{name}.clone()" for name in names]
    return Program(draft.mesh, tuple(draft.inputs), tuple(draft.lines), tuple(results), draw(st.booleans()))
