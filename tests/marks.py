"""Putting some of a test's cases behind `-m slow` or `-m rehearsal`."""

import os

import pytest


def slow(*values):
    """A case of a parametrised test that only `-m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def rehearsal(*values):
    """One that only `-m rehearsal` runs."""
    return pytest.param(*values, marks=pytest.mark.rehearsal)


def slow_except(quick, cases):
    """The cases of a sweep, of which the usual run has only those in `quick`."""
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(case) for case in cases]


def rehearsed_on_jax(test):
    """For a test of what all backends do alike, in which JAX would spend seconds compiling."""
    return pytest.mark.rehearsal(test) if os.environ.get("KERAS_BACKEND") == "jax" else test
