"""What would happen on a GPU, with the device or its library replaced."""

import importlib.metadata
import os
import subprocess
import tomllib
from unittest import mock

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from support import ROOT, SMALL, TESTS, command, run_code, tokenizer

import keras_xformer as kx
from keras_xformer.backend import devices
from keras_xformer.exporting.program import Settings
from keras_xformer.exporting.traced import delegate, task_program
from keras_xformer.runtime import providers

ONNX = TESTS / "golden/1/classifier.onnx"
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def test_an_export_is_verified_on_the_cpu(tmp_path, monkeypatch):
    from tensorflow.python.eager.context import context

    def stop(*_, **__):
        raise InterruptedError(context().device_name)

    monkeypatch.setattr(task_program, "describe_task", stop)
    with pytest.raises(InterruptedError, match="CPU:0"):
        kx.Classifier(tokenizer(), 2, **SMALL).export(tmp_path / "m.onnx")


def test_exports_second_process_sees_no_gpu(tmp_path, monkeypatch):
    run = mock.Mock(return_value=subprocess.CompletedProcess([], 0, ""))
    monkeypatch.setattr(subprocess, "run", run)
    model = kx.Classifier(tokenizer(), 2, **SMALL)
    delegate.export_on_tensorflow(
        model, tmp_path / "m.onnx", None, Settings("onnx", True, None, 18), print
    )
    assert run.call_args.kwargs["env"]["CUDA_VISIBLE_DEVICES"] == "-1"


def test_a_provider_is_used_or_refused(monkeypatch):
    assert kx.load(ONNX, providers=[CPU]).classify(["red cat"])[0].label == "cat"
    with pytest.raises(ValueError, match=f"{CUDA} cannot be used. This onnxruntime has only"):
        kx.load(ONNX, providers=[CUDA])
    with pytest.raises(ValueError, match="ONNX files only"):
        kx.load(ONNX.with_suffix(".keras"), providers=[CPU])

    asked, session = [], onnxruntime.InferenceSession

    def without_a_gpu(path, settings, providers, **options):
        asked.append(providers)
        return session(path, settings, [CPU], **options)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", without_a_gpu)
    result = command("predict", ONNX, stdin="red cat")
    assert asked == [[(CUDA, {"use_tf32": "0"})], [CPU]]
    assert result.stdout == "cat\n"
    assert f"{CUDA} cannot be used" in result.stderr


# As onnxruntime-gpu 1.32 words them.
NO_LIBRARY = "Failed to load libcublasLt.so.13: libcublasLt.so.13: cannot open shared object file"
OLD_DRIVER = (
    f"onnxruntime/core/providers/cuda/cuda_call.cc:154 {'std::conditional_t ' * 40}"
    "CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version ; GPU=-1 ; "
)


@pytest.mark.parametrize(
    ("driver", "printed", "failure", "message"),
    [
        ("none.so", "", None, "No NVIDIA driver was found"),
        (
            None,
            NO_LIBRARY,
            None,
            "libcublasLt.so.13 of CUDA 13 is missing. Install onnxruntime-gpu",
        ),
        (None, "", OLD_DRIVER, "used. CUDA failure 35: .* runtime version. .* driver for CUDA 13"),
        (None, "", None, "It did not start"),
        (None, "", "Protobuf parsing failed.", "It is damaged"),
    ],
    ids=["driver", "library", "old driver", "unknown", "file"],
)
def test_why_cuda_does_not_start(monkeypatch, capsys, driver, printed, failure, message):
    steps, session = [], onnxruntime.InferenceSession

    def start(path, settings, providers, **options):
        steps.append("session")
        if failure:
            raise RuntimeError(failure)
        return session(path, settings, [CPU], **options)

    monkeypatch.setattr(providers, "_DRIVER", driver)  # None opens the program itself.
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: (print(printed), steps.append("dlls")))
    monkeypatch.setattr(onnxruntime, "InferenceSession", start)
    with pytest.raises(ValueError, match=message):
        kx.load(ONNX, providers=[CUDA])
    assert (steps, capsys.readouterr().out) == (["dlls", "session"], "")


def environment_of(*arguments, at, **variables):
    """The environment in which the command reaches the function `at`."""
    seen = {}

    def stop(*_, **__):
        seen.update(os.environ)
        raise ValueError

    with mock.patch(at, stop), mock.patch.dict(os.environ, variables):
        os.environ.pop("KERAS_BACKEND", None)
        command(*arguments)
    return seen


def test_every_command_takes_the_gpu_and_only_the_memory_it_needs(monkeypatch):
    plugin = importlib.metadata.EntryPoint("xla_cuda13", "", "jax_plugins")
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [plugin])
    for name in ("predict", "evaluate", "chat"):
        seen = environment_of(name, "m.keras", at="keras_xformer.load")
        assert seen["KERAS_BACKEND"] == "jax"
        assert seen["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        assert seen["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


@pytest.fixture
def train(tmp_path):
    (tmp_path / "a.csv").write_text("red cat,0\nbig dog,1\nsmall cat,0\nred dog,1\n")
    files = ["--data", tmp_path / "a.csv", "--output", tmp_path / "m.keras"]
    return ["train", "classify", *files, "--epochs", 1]


def test_devices_hides_the_other_gpus(train, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # An earlier `export` sets it.
    at = "keras_xformer.backend.devices.distributed"
    seen = environment_of(*train, "--devices", 2, at=at, CUDA_VISIBLE_DEVICES="4,6,7")
    assert seen["CUDA_VISIBLE_DEVICES"] == "4,6"
    assert environment_of(*train, "--devices", 1, at=at)["CUDA_VISIBLE_DEVICES"] == "0"


@pytest.mark.slow
def test_a_model_that_overflows_float16_trains_in_float32_on_a_t4(train, tmp_path, monkeypatch):
    model = kx.Classifier(tokenizer(), 2, **SMALL)
    table = model.network.embedding.embeddings
    table.assign(np.sign(keras.ops.convert_to_numpy(table)) * 1e5)
    model.save(tmp_path / "large.keras")
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu("Tesla T4", False)])
    line = [*train, "--from", tmp_path / "large.keras", "--no-xla"]
    assert "overflow float16. Choose" in command(*line, "--precision", "float16").stderr
    result = command(*line)
    assert result.returncode == 0, result.stderr
    assert "Tesla T4, tensorflow, float32" in result.stderr


def test_running_out_of_memory_names_the_batch_size(monkeypatch):
    from jax.errors import JaxRuntimeError

    for error in (
        JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."),
        ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."),
        tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor"),
    ):
        monkeypatch.setattr(kx, "load", mock.Mock(side_effect=error))
        assert "Try a smaller --batch-size" in command("predict", "m.keras").stderr


def test_another_count_of_devices_is_a_clear_error():
    tf.zeros(1)
    with pytest.raises(ValueError, match="already started with 1"), kx.distributed(3):
        pass


@pytest.mark.slow
def test_under_slurm_a_process_keeps_all_of_its_gpus():
    code = """
        import socket, jax, pytest, keras_xformer as kx

        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        with kx.distributed(2, address, 1, 0) as count:
            assert (count, jax.config.read("jax_cuda_visible_devices")) == (2, "all")
        with pytest.raises(ValueError, match="already started with 2"), kx.distributed(3):
            pass
    """
    slurm = {
        "JOB_ID": "1",
        "STEP_NODELIST": "localhost",
        "NTASKS": "1",
        "PROCID": "0",
        "LOCALID": "0",
    }
    run_code(code, KERAS_BACKEND="jax", **{f"SLURM_{name}": x for name, x in slurm.items()})


def test_each_jax_extra_brings_scipy():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert ["scipy" in extras[name] for name in extras if name.startswith("jax")] == [True] * 3
