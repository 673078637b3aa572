"""Immutable descriptions of where a tensor's elements are. No data and no process group."""

from hp.layout.dim import Coords, Dim, Factor
from hp.layout.layout import Layout
from hp.layout.mesh import Mesh
from hp.layout.spec import Factored, Home, Interleaved, P, Ragged

__all__ = ["Coords", "Dim", "Factor", "Factored", "Home", "Interleaved", "Layout", "Mesh", "P", "Ragged"]
