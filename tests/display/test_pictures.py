import re
import time
from xml.etree import ElementTree

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import hp
import hp.testing
from hp import Factored, Interleaved, Layout, Mesh, P, Ragged
from hp.display import picture
from tests.helpers import line, put, square


@pytest.fixture
def shown(capsys):
    def shown(x):
        hp.show(x)
        return capsys.readouterr().out

    return shown


def words(x):
    """The text of the picture, which must be well-formed and need no styles or scripts."""
    svg = x._repr_html_().partition("<pre>")[0]
    nodes = list(ElementTree.fromstring(svg).iter())
    assert {node.tag.rpartition("}")[2] for node in nodes} == {"svg", "rect", "text"}
    assert not any(name == "style" or name.startswith("on") for node in nodes[1:] for name in node.attrib)
    return [node.text for node in nodes if node.text]


@hypothesis.given(st.data(), st.sampled_from([(), (0, 3), (7,), (6, 4), (3, 4, 5), (2, 3, 2, 4)]))
def test_each_block_names_the_ranks_that_hold_it(data, shape):
    mesh = data.draw(hp.testing.meshes())
    mesh = Mesh(mesh.shape, mesh.axis_names, ranks=data.draw(st.permutations(range(mesh.size))))
    layout = data.draw(hp.testing.layouts(mesh, shape, torch.float32))
    plain = torch.arange(layout.numel).view(shape)
    shards = dict(zip(mesh.ranks, hp.local_shards(hp.distribute(plain, mesh, layout.reduced.spec))))
    drawn = picture.of_layout(layout)
    dims = [int(d) for d in re.findall(r"dim (\d)", drawn.down + " " + drawn.across)]
    for row, blocks in zip(drawn.rows, drawn.blocks):
        for column, block in zip(drawn.columns, blocks):
            if block:
                spans = dict(zip(dims, re.findall(r"(\d+):(\d+)", f"{row.label} {column.label}")))
                part = plain[
                    tuple(slice(*map(int, spans[d])) if d in spans else slice(None) for d in range(len(shape)))
                ]
                holders = {rank for rank, shard in shards.items() if torch.isin(part, shard).all()}
                named = set(map(int, re.findall(r"\d+", block.label)))
                assert block.empty == (not part.numel()) and block.caption in words(layout)
                assert named <= holders if block.empty or "…" in block.label else named == holders


@pytest.mark.parametrize(
    "shape, spec, expected",
    [
        ((4, 4), P("x", "y"), ["2:4", "Each shard has shape [2, 2], 16 B."]),
        ((3,), P(("x", "y")), ["3: empty", "Uneven: shapes run from [0] to [1]", "Empty on 1 of 4 ranks: 3."]),
        ((12,), P(Interleaved("y", 3)), ["10:12", "Interleaved: dim 0 is 3 groups of 4", "Replicated over x"]),
        ((8,), P(Factored((2, Ragged("x", (0, 2))), (4, "y"))), ["Empty on 2 of 4 ranks: 0, 1."]),
        ((), P(partial="x"), ["0,1 + 2,3", "Pending sum over x: 2 terms"]),
        ((4,), P("x", partial={"y": "max"}), ["max(2; 3)"]),
        ((None, 2), P("x"), ["depends on data"]),
        ((2, 3, 4, 5), P(None, "x"), ["dim 1 @x", "dim 3", "not drawn: dim 0, 2."]),
    ],
)
def test_awkward_parts_are_told_apart(shown, shape, spec, expected):
    layout = Layout(square(), shape, spec)
    text, svg = shown(layout), "\n".join(words(layout))
    assert all(part in text and part in svg for part in expected), text


def test_a_mesh_shows_its_order_of_ranks(shown):
    assert re.findall(r"│ (\d) │ (\d) │", shown(Mesh((2, 2), ("x", "y"), ranks=[3, 1, 0, 2]))) == [
        ("3", "1"),
        ("0", "2"),
    ]
    assert "1 rank," in shown(Mesh((), ()))


@pytest.mark.parametrize("shape", [(16384,), (128, 16, 8), (2,) * 14])
def test_many_ranks_are_summarised_quickly(shown, shape):
    mesh = Mesh(shape, [f"a{i}" for i in range(len(shape))], backend="abstract")
    axes, start = mesh.axis_names, time.process_time()
    specs = [P(), P(axes), P(partial=axes), P(Interleaved(axes, 10**9)), P(axes[0], axes[1:])]
    for x in [mesh, Layout(mesh, [3] * 14, P(*axes)), *(Layout(mesh, (10**15, 7), spec) for spec in specs)]:
        assert len(x._repr_html_()) < 20_000 and "16383" in (text := shown(x)) and text.count("\n") < 45
    assert time.process_time() - start < 3


def test_names_are_escaped(shown):
    name = '<script>&"\x1b'
    mesh = Mesh((2, 2), (name, "</svg>"))
    x = hp.distribute(torch.ones(4), mesh, P(name, partial="</svg>"))
    for item in (mesh, hp.layout_of(x), x):
        assert "<script" not in item._repr_html_() and "\x1b" not in shown(item)
        assert '<script>&"\\x1b' in words(item)[0]


def test_show_works_inside_transforms(shown):
    x, seen = put(torch.ones(4, 3), "x"), []

    def loud(x):
        seen.append(shown(x))
        return x.sum()

    torch.func.grad(loud)(x)
    torch.func.vmap(loud)(x)
    hp.shard_map(line(), P("x"), P(partial="x"))(loud)(x)
    assert seen[0] == shown(x) and seen[1] == shown(x) + "vmap hides dim 0 from the function.\n"
    assert "0 | 1 | 2 | 3" in seen[2] and "Inside shard_map" in seen[2]


@pytest.mark.parametrize("x", [torch.ones(2), P("x"), None])
def test_show_refuses_what_has_no_layout(x):
    with pytest.raises(hp.ShardingError, match="takes a Mesh, a Layout or a sharded tensor"):
        hp.show(x)
