import ast
import doctest
import re
from pathlib import Path

import pytest
import torch

import hp
import hp.testing
from docs import list_rules

ROOT = Path(__file__).parent.parent
PUBLIC = {name: getattr(module, name) for module in (hp, hp.testing, hp.hf) for name in module.__all__}
LAYERS = [
    "errors trees compat",
    "layout",
    "ops",
    "runtime",
    "graph",
    "timing",
    "transforms",
    "models",
    "planning",
    "checkpoint display testing",
    "hf",
]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_an_example_that_runs(name):
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"hp": hp, "torch": torch}, name, None, 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/writing-rules.md", "docs/graph.md"])
def test_a_page_prints_what_it_shows(page, capsys):
    """Its Python blocks run in order, as one file. A text block after one has what that prints."""
    blocks = re.findall(r"```python\n(.*?)```(?:\s+```text\n(.*?)```)?", (ROOT / page).read_text(), re.S)
    names = {}
    for code, printed in blocks:
        exec(compile(code, "example.py", "exec"), names)
        assert capsys.readouterr().out == printed
    assert any(printed for _, printed in blocks)


def test_every_patch_to_torch_is_listed():
    functions = ast.parse((ROOT / "hp/compat/patches.py").read_text()).body
    patches = {node.name for node in functions if isinstance(node, ast.FunctionDef) and node.name[0] != "_"}
    assert set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/patches.md").read_text(), re.M)) == patches


def test_the_manual_names_only_files_that_exist():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text()):
            assert (page.parent / link).exists(), (page, link)
        for path in re.findall(r"`([\w/]+/(?:\w+\.py)?)`", page.read_text()):
            assert any(ROOT.glob(f"[ht]*/**/{path}")) or (ROOT / path).exists(), (page, path)


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it lists the ops of the pinned torch")
def test_the_page_of_rules_is_current():
    assert list_rules.PAGE.read_text() == list_rules.page(), "run `make docs`"


def test_imports_go_one_way():
    level = {name: i for i, names in enumerate(LAYERS) for name in names.split()}
    for path in (ROOT / "hp").glob("*/**/*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "hp":
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert all(level[name] <= level[path.relative_to(ROOT).parts[1]] for name in used), (path, used)
