"""The command line finds JAX by itself where TensorFlow is absent."""

import pytest
from support import run

import keras_xformer as kx

HIDDEN = """
import os, sys
sys.modules["tensorflow"] = None
del os.environ["KERAS_BACKEND"]  # It only kept JAX among the process's packages.
from keras_xformer.cli import main
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_train_predict_and_export(tmp_path):
    def command(line, **options):
        fresh = {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path)}
        return run("-c", HIDDEN, *line.split(), cwd=tmp_path, **fresh, **options)

    (tmp_path / "a.csv").write_text("red cat,animal\nbig house,place")
    sizes = "--num-layers 1 --width 16 --dropout 0 --learning-rate 0.02"
    assert "jax, float32" in command(f"train classify --data a.csv --output m.keras {sizes}").stderr
    assert command("predict m.keras", stdin="big house").stdout == "place\n"
    assert "needs TensorFlow" in command("export m.keras m.onnx").stderr
    assert kx.load(tmp_path / "m.keras").classify(["red cat"])[0].label == "animal"
