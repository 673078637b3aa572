"""Write docs/rules.md from the rule table."""

import collections
import textwrap
from pathlib import Path

import torch

from hp.compat import private
from hp.ops import planner, table
from hp.ops.schema import schema_of

PAGE = Path(__file__).with_name("rules.md")
HEAD = """# Ops with a rule

Generated from the rule table by `make docs`, a section for each file of `hp/ops/rules/`. In-place and `out=` forms
derive from these. Ops that torch defines by others, such as `linear` and `einsum`, need no rule, and those with a
core decomposition run by that.
"""


def page() -> str:
    files = collections.defaultdict(set)
    for full in private.all_ops():
        namespace, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            derived = (
                schema_of(op).functional and op not in table.RULES or name.endswith("_") and not name.endswith("__")
            )
            if not derived and (op in table.RULES or not private.is_composite(op)) and (rule := planner.rule_for(op)):
                files[rule.fn.__module__.rpartition(".")[2].replace("table", "by torch's decompositions")].add(name)
    sections = [
        f"\n## {file}\n\n{textwrap.fill(', '.join(f'`{n}`' for n in sorted(names)), 120)}\n"
        for file, names in sorted(files.items())
    ]
    return HEAD + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
