"""Assertions for your own tests: a fusion's results, its plan and its use of the cache."""

from fuser_dsl.reference.comparison import mismatch
from fuser_dsl.testing.assertions import assert_matches, assert_plan, isolated_cache, no_compiles

__all__ = ["assert_matches", "assert_plan", "isolated_cache", "mismatch", "no_compiles"]
