"""Splits a test's cases between the quick tests and the slow ones."""

import pytest


def slow_but(quick, cases):
    """The `cases` for `parametrize`, each marked slow unless it is one of `quick`."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(case) for case in cases]


def slow(case):
    """One case for `parametrize`. A tuple has a value for each argument."""
    values = case if isinstance(case, tuple) else (case,)
    return pytest.param(*values, marks=pytest.mark.slow)
