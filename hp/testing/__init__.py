"""Property-based tests of sharded code. Needs hypothesis: install hp with its `testing` extra."""

from hp.testing.laws import assert_matches, check_rule
from hp.testing.strategies import layouts, meshes, specs

__all__ = ["assert_matches", "check_rule", "layouts", "meshes", "specs"]
