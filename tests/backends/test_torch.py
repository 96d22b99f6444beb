"""A file for each backend, so that they can run side by side."""

import pytest
from support import run_portable_tests


@pytest.mark.slow
def test_the_layers_the_search_and_a_fit_of_each_task():
    run_portable_tests("torch")


@pytest.mark.rehearsal
def test_the_rest_of_models_and_training():
    run_portable_tests("torch", rest=True)
