import functools
import gc
import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Each worker has one core, on which more threads only wait for each other. Subprocesses inherit it.
for name in (
    "OMP_NUM_THREADS",
    "ORT_INTRA_OP_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "TF_NUM_INTRAOP_THREADS",
):
    os.environ.setdefault(name, "1")

# The folder of `support.shared`. Workers inherit it, and .ci/run gives one to both of its runs.
if "KX_TEST_FILES" not in os.environ:
    _files = tempfile.TemporaryDirectory(prefix="keras_xformer-tests-")
    os.environ["KX_TEST_FILES"] = _files.name

# The frameworks hold millions of objects, which the collector would walk over every few seconds.
gc.set_threshold(50_000, 20, 20)

if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
    sys.modules["tensorflow"] = None  # The other backends must work with TensorFlow absent.


# Workers take whole files in this order, and then the rest, so that they end together.
LONGEST = [
    "backends/test_jax.py",
    "backends/test_torch.py",
    "test_docs.py",
    "exporting/test_translator_exports.py",
    "pretrained/test_writers.py",
    "clients/test_web.py",
    "exporting/test_task_exports.py",
    "runs/test_resuming.py",
    "pretrained/test_readers.py",
    "exporting/test_own_models.py",
    "exporting/test_own_searches.py",
    "layers/test_contract.py",
    "decoding/test_caching.py",
    "decoding/test_sequence_generator.py",
    "cli/test_commands.py",
    "serving/test_server.py",
    "serving/test_replies.py",
    "exporting/test_answers_and_masks.py",
    "cli/test_tasks.py",
    "exporting/test_openvino.py",
    "test_golden.py",
    "cli/test_disasters.py",
    "test_examples.py",
    "training/test_keras_losses_and_metrics.py",
    "models/test_plain_keras.py",
    "exporting/test_limits.py",
    "test_imports.py",
    "runs/test_ownership.py",
    "cli/test_reading.py",
    "exporting/test_decoder.py",
    "models/test_readers.py",
    "models/test_translator.py",
    "models/test_language_model.py",
    "layers/test_traps.py",
    "training/test_fit.py",
    "runs/test_runs.py",
]


def pytest_itemcollected(item):
    from support import ON_EVERY_BACKEND

    if item.path.parent in ON_EVERY_BACKEND:
        item.add_marker("every_backend")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(LONGEST)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def pytest_collection_finish():
    gc.freeze()
    if tensorflow := sys.modules.get("tensorflow"):
        # It would record Python's stack for each traced operator, only to quote it in errors.
        from tensorflow.python.util import tf_stack

        tf_stack.extract_stack = functools.cache(tf_stack.extract_stack)
        tensorflow.debugging.disable_traceback_filtering()
    if mlir := sys.modules.get("jax._src.interpreters.mlir"):
        # JAX would load all of its compiler's dialects again for each operator that it runs.
        mlir.make_ir_context = functools.cache(mlir.make_ir_context)


def pytest_runtest_logfinish():
    # Keras's `quantize` and our `export` collect garbage, and would walk over all that tests keep.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    if "keras" not in sys.modules:
        return
    # Keras draws nothing from TensorFlow's own seed but the order of arrays in `fit`. Setting it
    # drops every kernel and optimised graph, which each test would then make again.
    tensorflow = sys.modules.get("tensorflow")
    with mock.patch.object(tensorflow.random, "set_seed") if tensorflow else nullcontext():
        sys.modules["keras"].utils.set_random_seed(0)


@pytest.fixture
def shallow_tiny(monkeypatch):
    """Gives the `tiny` preset one layer, for programs that are run as they are written."""
    from keras_xformer.models import head_task, masked_language_model, presets

    monkeypatch.setitem(presets.PRESETS["tiny"], "num_layers", 1)
    for task in (head_task.HeadTask, masked_language_model.MaskedLanguageModel):
        monkeypatch.setitem(task._tiny, "num_layers", 1)


@pytest.fixture
def long_prompts(monkeypatch):
    """Let `generate_ids` take more than the context, as a stream's later searches do."""
    methods = "keras_xformer.tasks.generate.GenerationMethods"
    monkeypatch.setattr(f"{methods}._checked_ids", lambda model, ids: model._padded_ids(ids))


@pytest.fixture
def policy():
    """Sets Keras's global dtype policy for one test."""
    import keras

    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")
