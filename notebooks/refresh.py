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


def for_github(output: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    """GitHub strips an SVG that is inside HTML, and shows one that is an output of its own."""
    data = output.get("data", {})
    if not data.get("text/html", "").startswith("<svg"):
        return [output]
    picture, end, values = data["text/html"].partition("</svg>")
    text = data["text/plain"]
    image = new_output(
        "display_data", {"image/svg+xml": picture + end, "text/plain": text.partition("\n")[0]}
    )
    return [image, new_output("display_data", {"text/plain": text})] if values else [image]


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        notebook = nbformat.read(path, as_version=4)
        run(notebook)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [new for output in cell.outputs for new in for_github(output)]
        nbformat.write(notebook, path)
