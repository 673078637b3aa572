"""Back ends: collectives over a tuple of shards. Nothing above knows which one it is on."""

from hp.layout import Mesh
from hp.runtime.backends import distributed, simulated
from hp.runtime.backends.base import Backend


def backend_of(mesh: Mesh) -> Backend:
    return distributed.backend(mesh) if mesh.backend == "distributed" else simulated.Simulated(mesh)
