import re

import pytest
import torch

import hp
from hp import Layout, P
from tests.helpers import line


def layers(x, weights):
    x = x.cos()
    for w in weights:
        x = (x @ w).relu()
    return x.sum()


def explained(count, stage=lambda fn: fn):
    return hp.explain(stage(layers), Layout(line(), (8, 100), P("x")), [Layout(line(), (100, 100), P("x"))] * count)


@pytest.mark.parametrize("stage", [lambda fn: fn, hp.jit])
def test_the_costliest_line_comes_first_with_its_reason(stage):
    text = repr(explained(1, stage))
    assert text.index("x = (x @ w).relu()") < text.index("return x.sum()") < text.index("x = x.cos()")
    assert "Over x: 30.0 kB in 1 all_gather, 1 all_reduce" in text
    assert "mm(f32[8@x, 100], f32[100@x, 100]) -> f32[8@x, 100]" in text and "mm needs dim 0 whole" in text


def test_repeats_are_merged():
    few, many = repr(explained(2)), repr(explained(100))
    assert many.count("\n") == few.count("\n") and "3.0 MB      100 x all_gather over x, 30.0 kB each" in many


def test_what_is_left_out_is_counted():
    scope = {}
    exec("def long(x):\n" + "    (x * 2).sum()\n" * 20, scope)
    text = repr(hp.explain(scope["long"], Layout(line(), (8,), P("x"))))
    assert re.search(r"72 B  on 12 more lines", text) and text.count("and 1 more op") == 8


@pytest.mark.filterwarnings("ignore::hp.errors.FallbackWarning")
def test_fallbacks_and_guesses_are_reported():
    @torch.library.custom_op("report::bare", mutates_args=())
    def bare(x: torch.Tensor) -> torch.Tensor:
        return x.flip(0)

    bare.register_fake(torch.empty_like)
    x = Layout(line(), (8,), P("x"))
    text = repr(hp.explain(lambda x: (x.tolist(), bare(x)), x))
    assert "Fallbacks, which gather their operands: report.bare.default" in text and "made-up" in text
    assert repr(hp.explain(lambda x: x, x)).startswith("0 ops, 0 collectives.")


def test_html_escapes_names_and_source():
    x = Layout(hp.Mesh(2, "<script>"), (8,), P("<script>"))
    html = hp.explain(lambda x: x.sum() if "<img>" else x, x)._repr_html_()
    assert "<script" not in html and "<img" not in html and "all_reduce over &lt;script&gt;" in html
