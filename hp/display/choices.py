"""A choice as code, with its costs and the runners-up in comments."""

import re
from collections.abc import Iterator, Mapping

from hp.display import times
from hp.display.words import duration, printable, size
from hp.layout import P
from hp.planning.choice import Choice


def _literal(pattern: str) -> str:
    is_simple = pattern.isprintable() and "'" not in pattern and not pattern.endswith("\\")
    return f"r'{pattern}'" if is_simple else repr(pattern)


def _table(name: str, specs: Mapping[str, P]) -> Iterator[str]:
    rows = [f"    {_literal(pattern)}: {spec!r},\n" for pattern, spec in specs.items()]
    yield f"{name} = {{" + "\n" * bool(rows) + "".join(rows) + "}"


def text(choice: Choice) -> str:
    options = "".join(f", {name}={value!r}" for name, value in choice._mesh_options.items())
    code = [
        f"mesh = Mesh({choice.shape}, {choice.axis_names}{options})",
        *_table("plan", choice.plan),
        *_table("outputs", choice.outputs),
        f"in_specs = {choice.in_specs!r}",
        f"out_specs = {choice.out_specs!r}",
    ]
    used = re.findall(r"\b(Factored|Interleaved|Mesh|P|Ragged)\(", "\n".join(code))
    before = [
        choice.description,
        f"A step takes {times.summary(choice.timing)}",
        f"A rank holds {size(choice.peak_bytes)}.",
    ]
    after = ["hp.distribute_module(model, mesh, plan, outputs=outputs)"]
    after += ["step = hp.jit(hp.shard(mesh, in_specs, out_specs)(step))"]
    if choice.runners_up:
        after += ["", "Runners-up:"]
    for other in choice.runners_up:
        after += [f"{duration(other.seconds):>9} {size(other.peak_bytes):>9}  {other.description}: {other.reason}"]
    comments = lambda lines: [f"# {printable(line)}".rstrip() for line in lines]
    return "\n".join([*comments(before), f"from hp import {', '.join(sorted(set(used)))}", *code, *comments(after)])
