"""Short ways to say what tests say often."""

import pytest
import torch

import hp

OLD_TORCH = torch.__version__ < "2.13"


def line():
    return hp.Mesh((4,), ("x",))


def square():
    return hp.Mesh((2, 2), ("x", "y"))


def put(tensor, *dims, mesh=None, **spec):
    """`tensor` as a sharded leaf; on four ranks along "x" unless a mesh is given."""
    sharded = hp.distribute(tensor.detach(), mesh or line(), hp.P(*dims, **spec))
    return sharded.requires_grad_(tensor.requires_grad)


def kinds(log):
    return [collective.kind for collective in log.collectives]


def traffic(fn, *args):
    """`fn(*args)` and the log of it, which must hold no fallback."""
    with hp.record() as log:
        out = fn(*args)
    assert not log.fallbacks
    return out, log


def assert_equal(got, want, **options):
    torch.testing.assert_close(hp.gather(got), want, equal_nan=True, **options)


def eagerly(cause):
    """Expect a jitted call to run eagerly. Outside such a block, that fails the test."""
    return pytest.warns(UserWarning, match=f"hp.jit runs .* eagerly.*{cause}")


def mostly_long(cases, *quick):
    """The cases, of which `make test` runs only these."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.long) for case in cases]
