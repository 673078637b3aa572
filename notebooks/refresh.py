"""Run notebooks and store their outputs, in forms that GitHub shows.

python notebooks/refresh.py [NOTEBOOK ...]
"""

import sys
from pathlib import Path

import nbclient
import nbformat
from nbformat.v4 import new_output

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def run(notebook: nbformat.NotebookNode) -> None:
    nbclient.execute(notebook, record_timing=False, coalesce_streams=True)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # hp.auto leaves a blank line where it showed its progress
            cell.outputs = [
                out for out in cell.outputs if out.get("name") != "stderr" or out.text.strip()
            ]


def for_github(output: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    """GitHub strips an SVG that is inside HTML, and shows one that is an output of its own."""
    data = output.get("data", {})
    before, start, rest = data.get("text/html", "").partition("<svg")
    if not start:
        return [output]
    picture, end, after = rest.partition("</svg>")
    text = data["text/plain"]
    shown = [{"image/svg+xml": start + picture + end, "text/plain": text.partition("\n")[0]}]
    if before:  # a report, with a timeline in its middle
        shown = [{"text/html": before}, *shown, {"text/html": after}]
    elif after:  # a tensor's values
        shown.append({"text/plain": text})
    return [new_output("display_data", part) for part in shown]


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        notebook = nbformat.read(path, as_version=4)
        run(notebook)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [new for output in cell.outputs for new in for_github(output)]
        nbformat.write(notebook, path)
