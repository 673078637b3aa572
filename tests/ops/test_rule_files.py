"""The files of `hp/ops/rules/` stand alone, so the order in which they are loaded decides nothing."""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from hp.ops import rules, table

FOLDER = Path(rules.__file__).parent
HELPERS = "hp.ops.rules.helpers"


def imported(path: Path) -> Iterator[str]:
    """The full name of everything that a file imports, at any depth."""
    package = ".".join(["hp.ops.rules", *path.relative_to(FOLDER).parts[:-1]])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_no_file_imports_a_file_of_rules() -> None:
    inside = [(path.name, name) for path in FOLDER.rglob("*.py") for name in imported(path) if "hp.ops.rules" in name]
    assert inside and not [(file, name) for file, name in inside if not name.startswith(HELPERS)]


def test_the_helpers_hold_no_rule() -> None:
    entered = [*table.RULES.values(), *(rule for _, rule in table.FAMILIES)]
    assert not [rule.fn for rule in entered if rule.fn.__module__.startswith(HELPERS)]
