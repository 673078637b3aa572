"""A layout as plain data, which `torch.load` can read without running any code that the file names."""

from typing import Any

from hp.errors import ShardingError
from hp.layout.layout import Layout
from hp.layout.mesh import Mesh, process
from hp.layout.spec import Factored, P, Ragged


def describe(layout: Layout) -> dict[str, Any]:
    mesh = layout.mesh
    make, (shape, axis_names) = mesh.__reduce__()
    ranks = mesh.ranks if isinstance(mesh.ranks, tuple) else None
    return {
        "mesh": {"shape": shape, "axis_names": axis_names, **make.keywords, "ranks": ranks},
        "size": mesh.size,
        "shape": layout.shape,
        "dims": [[(f.size, f.axes, f.sizes if f.cuts else None) for f in dim] for dim in layout.dims],
        "pending": dict(layout.pending),
        "on": layout.spec.on,
        "dtype": layout.dtype,
    }


def fits_this_job(saved: dict[str, Any]) -> bool:
    """Whether its mesh can be made here."""
    _, processes = process() or (0, 1)
    return saved["mesh"]["backend"] != "distributed" or saved["size"] == processes


def layout_from(saved: dict[str, Any]) -> Layout:
    """Undo `describe`, by the public constructors, which check what they are given."""
    try:
        entries = [
            Factored(*((size, Ragged(axes, sizes) if sizes else axes) for size, axes, sizes in factors))
            for factors in saved["dims"]
        ]
        spec = P(*entries, partial=saved["pending"], on=saved.get("on"))
        return Layout(Mesh(**saved["mesh"]), saved["shape"], spec, saved["dtype"])
    except (KeyError, TypeError, ValueError) as error:
        raise ShardingError(f"a pickled layout is not valid ({error}). Use another copy of the file.") from None
