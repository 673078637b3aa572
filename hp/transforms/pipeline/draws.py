"""Random draws must come in the loop's order, so every rank makes a microbatch's before any stage starts on it.

On a mesh with rng="sharded" an op draws only a key, from which its stage later computes the numbers.
"""

import torch

from hp.compat.private import Op
from hp.errors import ShardingError
from hp.graph.graph import Buffer, Graph, Kind, Node, Symbol
from hp.graph.program import Kernel
from hp.layout import Mesh
from hp.ops.schema import schema_of
from hp.runtime.rng.generators import get_state, set_state
from hp.transforms.pipeline.microbatch import Unpipelinable


def _uses_a_generator(kernel: Kernel) -> bool:
    if isinstance(kernel.target, Op):
        return kernel.pinned and torch.Tag.nondeterministic_seeded in kernel.target.tags
    return kernel.target in (get_state, set_state)


def _draws(node: Node) -> bool:
    """A stage's own kernels are in its processes only, so the op is asked too."""
    schema = schema_of(node.op) if node.kind is Kind.OP and isinstance(node.op, Op) else None
    itself = schema and not schema.only_computes and schema.draws(schema.bind(node.args, dict(node.kwargs)))
    return bool(itself) or any(map(_uses_a_generator, node.kernels))


def _has_a_home(node: Node) -> bool:
    return any(symbol.home for symbol in (*node.reads, *node.results))


def _with_keys_apart(node: Node) -> list[Node]:
    keys = [kernel for kernel in node.kernels if _uses_a_generator(kernel)]
    if not keys or any(kernel.target is not torch.ops.aten.randint.default for kernel in keys):
        return [node]
    symbols = [Symbol(None, 0, (Buffer(),), (kernel.out,)) for kernel in keys]
    drawing = Node(Kind.OP, "keys", results=symbols, pinned=True, sharded=False, line=node.line, kernels=keys)
    rest = [kernel for kernel in node.kernels if kernel not in keys]
    return [drawing, node.replace(reads=[*node.reads, *symbols], kernels=rest, pinned=False)]


def taken_out(nodes: list[Node], mesh: Mesh) -> tuple[list[Node], list[Node]]:
    """The nodes that use a generator, with all that they need; and the rest."""
    found, drawing = list[Node](), list[Node]()
    for node in nodes:
        if not node.pinned or not _draws(node):
            found.append(node)
            continue
        if mesh.rng != "sharded" and _has_a_home(node):
            raise ShardingError(
                f"{node.line} draws random numbers inside a stage ({node.op}), and stages that work at the same time "
                "can't draw in the loop's order from one generator. Make the mesh with rng=\"sharded\", or turn "
                "dropout off."
            )
        parts = _with_keys_apart(node) if node.sharded else [node]
        found += parts
        drawing.append(parts[0])
    if not drawing:
        return [], found
    loose = [node.replace(pinned=False) for node in found]
    needs, original = Graph((), loose, ()).dependencies(), dict(zip(loose, found))
    early = set(drawing)
    for node in reversed(loose):
        if original[node] in early:
            if _has_a_home(node):
                raise Unpipelinable(node.line, "draws random numbers in a way that depends on a stage's values")
            early.update(original[need] for need in needs[node])
    return [node for node in found if node in early], [node for node in found if node not in early]
