"""Each part of `benchmarks/gpu.py` runs with `--small`, and reports what really happened."""

import json
import math

import pytest
from support import ROOT, run

from keras_xformer.tasks import TASKS

pytestmark = pytest.mark.rehearsal

SCRIPT = ROOT / "benchmarks/gpu.py"
ON_CPU = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
QUICKER = {"ABSENT_MODULES": "pandas sklearn", "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0"}

# The calls share one process, because each new one would spend seconds on imports and compiling.
CALLS = """
import contextlib, io, json, sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, sys.argv[1])
import gpu

folder, calls = Path(sys.argv[2]), {}

def call(name, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            status = gpu.main([str(folder / "no data"), str(folder), *arguments])
        except SystemExit as error:
            status = error.code
    reports = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    calls[name] = {"status": status, "printed": printed.getvalue().splitlines(), **reports}

call("no gpu")
call("no gpu, one part", "flash")
call("stopped", "shakespeare", "--small", "--train-minutes", "0")
call("all", "--small")
with mock.patch.dict("keras_xformer.tasks.TASKS", {"summarize": None}, clear=True):
    call("new task", "tasks", "--small")

import keras_xformer as kx

held_out = (folder / "shakespeare-small/validation.txt").read_text()
model = kx.load(folder / "shakespeare-small/shakespeare.keras")
calls["saved loss"] = float(model.score([held_out])["loss"])
calls["has tensorflow"] = sys.modules.get("tensorflow") is not None
print(json.dumps(calls))
"""


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """For each call: its exit status, what it printed, and the JSON files there were after it."""
    result = run("-c", CALLS, SCRIPT.parent, tmp_path_factory.mktemp("gpu"), **ON_CPU, **QUICKER)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


def figures(calls, part):
    report = calls["all"][part]
    assert report["status"] == "finished", report["errors"]
    return report["figures"]


@pytest.mark.parametrize("part", ["flash", "tasks", "base", "memory", "multi30k", "shakespeare"])
def test_each_part_says_where_it_ran_and_claims_no_target(calls, part):
    report = calls["all"][part]
    assert figures(calls, part) and report["settings"] and report["target"]
    assert (report["part"], report["small"], report["met"]) == (part, True, None)
    assert (report["device"]["platform"], report["backend"]) == ("cpu", "jax")
    assert {"python", "keras", "jax", "keras-xformer"} <= set(report["versions"])
    assert calls["all"]["status"] == 0
    assert not calls["has tensorflow"]


def test_flash_agrees_and_admits_that_a_cpu_has_no_kernel(calls):
    (case,) = figures(calls, "flash").values()
    assert case["agrees"]
    assert not case["flash_kernel_used"]
    paths = case["flash"], case["explicit"]
    for errors in (case["error_to_explicit"], *(path["error_to_float32"] for path in paths)):
        assert list(errors) == ["outputs", "query_gradient", "key_gradient", "value_gradient"]
        assert all(0 < error < 0.02 for error in errors.values())
    assert all(path["temporary_bytes"] > 0 for path in paths)
    assert set(case["speed_ratio_to_explicit"]) == {"median", "min", "max"}


def test_each_task_learns_in_bfloat16(calls):
    found = figures(calls, "tasks")
    assert list(found) == list(TASKS)
    for task in found.values():
        assert (task["compute_dtype"], task["weight_dtypes"]) == ("bfloat16", ["float32"])
        assert task["finite"]
        assert min(task["losses"][1:]) < task["losses"][0]


def test_a_task_without_data_fails_the_part(calls):
    report = calls["new task"]["tasks"]
    assert (calls["new task"]["status"], report["status"]) == (1, "failed")
    assert "The task 'summarize' has no data" in report["errors"]["summarize"]


def test_base_is_measured_against_compiled_pytorch(calls):
    found = figures(calls, "base")
    assert list(found) == ["torch-compiled", "translator"]
    assert calls["all"]["base"]["settings"]["compiler"] == "eager"
    assert found["torch-compiled"]["speed_ratio_to_compiled_torch"]["median"] == 1
    for engine in found.values():
        assert [math.isfinite(loss) for loss in engine["losses"]] == [True, True]
        assert engine["peak_of"] == "process"


def test_memory_shows_that_the_explicit_path_is_not_linear(calls):
    found = figures(calls, "memory")
    assert 1.5 < found["growth_exponent"] < 2.1
    for length in found["lengths"].values():
        assert length["flash_kernels"] == {"forward": 0, "backward": 0}
        assert length["gpu_peak_bytes"] is None
        assert math.isfinite(length["loss"])


def test_the_recipes_report_what_they_print_and_save(calls):
    translator, printed = figures(calls, "multi30k"), calls["all"]["printed"]
    assert f"{translator['weights']:,} weights, BLEU {translator['bleu']:.2f}" in printed
    assert figures(calls, "shakespeare")["validation_loss"] == pytest.approx(calls["saved loss"])
    assert f"Validation loss {calls['saved loss']:.4f}" in printed


def test_a_recipe_stops_in_time_and_goes_on_when_repeated(calls):
    stopped = calls["stopped"]["shakespeare"]
    assert (calls["stopped"]["status"], stopped["status"]) == (3, "unfinished")
    assert stopped["note"] == "It stopped after epoch 1 of 2. Repeat the command to go on."
    assert "validation_loss" not in stopped["figures"]
    both = stopped["figures"], figures(calls, "shakespeare")
    assert [[logs["epoch"] for logs in x["epochs_of_this_call"]] for x in both] == [[1], [2]]


@pytest.mark.parametrize("call", ["no gpu", "no gpu, one part"])
def test_the_full_size_needs_a_gpu(calls, call):
    assert calls[call]["status"].startswith("JAX finds no GPU")
    assert set(calls[call]) == {"status", "printed"}  # It wrote no file.


def test_a_part_that_overruns_is_cut_off(tmp_path):
    result = run(SCRIPT, tmp_path, tmp_path, "flash", "--small", "--minutes", 0, **ON_CPU)
    report = json.loads((tmp_path / "flash.json").read_text())
    assert (result.returncode, report["status"], report["figures"]) == (3, "unfinished", {})
    assert report["note"].startswith("It was cut off")
