"""The notebooks run, stand up to being used out of order, and are stored fit to read."""

import copy
import re

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from notebooks.refresh import NOTEBOOKS, for_github, run
from tests.helpers import mostly_long

each = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# A second mesh, on which every transform fails half-way, in forward and in backward.
MISHAPS = """
def mishaps():
    import pytest

    other = hp.Mesh((3,), ("other",))
    x = hp.distribute(torch.ones(6), other, P("other")).requires_grad_()

    def forward(x):
        x.sin()
        raise KeyboardInterrupt

    def backward(x):
        y = x.sin()
        y.register_hook(lambda grad: 1 / 0)
        return torch.autograd.grad(y, x, y)

    strict, manual = hp.shard(other, None, None, strict=True), hp.shard_map(other, P("other"), P("other"))
    explained = lambda fn: lambda x: hp.explain(fn, x)
    for transform in (strict, manual, hp.jit, explained, lambda fn: hp.jit(strict(manual(fn)))):
        with pytest.raises(KeyboardInterrupt), hp.record(), hp.no_sync():
            transform(forward)(x)
    for transform in (strict, manual, explained):
        with pytest.raises(ZeroDivisionError):
            transform(backward)(x)
    assert x.sum().item() == 6 and "tensor([1., 1." in repr(x)

mishaps()
"""


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def kinds(outputs):
    return [output.get("name") or sorted(output.data) for output in outputs]


@pytest.mark.parametrize("path", mostly_long(NOTEBOOKS, *NOTEBOOKS[:2], NOTEBOOKS[3]), ids=lambda path: path.stem)
def test_it_runs_and_shows_what_is_stored(path):
    stored = code_cells(nbformat.read(path, as_version=4))
    notebook = nbformat.read(path, as_version=4)
    run(notebook)
    for cell, before in zip(code_cells(notebook), stored):
        assert kinds(new for output in cell.outputs for new in for_github(output)) == kinds(before.outputs), cell.source


@pytest.mark.parametrize("name", ["1_tour", "2_how_it_works", "4_transforms"])
def test_running_again_after_a_second_mesh_and_exceptions_gives_the_same(name):
    notebook = nbformat.read(NOTEBOOKS[0].with_stem(name), as_version=4)
    first = code_cells(notebook)
    again = [copy.deepcopy(cell) for cell in first for _ in range(2)]
    notebook.cells = [*first, new_code_cell(MISHAPS), *again]
    run(notebook)
    results = lambda cell: [output.get("text") or output.data for output in cell.outputs]
    for cell, repeated in zip(first, again[1::2]):
        if "catch_warnings" not in cell.source:  # a fallback is warned of once
            assert results(repeated) == results(cell), cell.source


@each
def test_it_is_stored_executed_with_no_paths_or_warnings(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr"
        data = output.get("data", {})
        text = "".join([output.get("text", ""), data.get("text/plain", ""), data.get("text/html", "")])
        assert not re.search(r"(?<![<\w])/\w+/|Warning|<svg", text)
