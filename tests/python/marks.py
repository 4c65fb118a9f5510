import pytest


def long(*values):
    """A case of a parametrized test that only `scripts/test --all` runs."""
    return pytest.param(*values, marks=pytest.mark.long)
