"""The paper's two models at their real size."""

import numpy as np
import pytest

import keras_xformer as kx

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tokenizer():
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (60_000, 7))
    tokenizer = kx.Tokenizer.train(["".join(word) for word in letters], 37_000)
    assert len(tokenizer) == 37_000
    return tokenizer


@pytest.mark.parametrize(
    ("preset", "width", "inner", "heads", "published"),
    [("base", 512, 2048, 8, 65e6), ("big", 1024, 4096, 16, 213e6)],
)
def test_the_papers_shape(tokenizer, preset, width, inner, heads, published):
    network = kx.Translator(tokenizer, preset).network
    attention, feed_forward, norm = (
        4 * (width + 1) * width,
        2 * width * inner + inner + width,
        2 * width,
    )
    layers = 6 * (attention + feed_forward + 2 * norm) + 6 * (
        2 * attention + feed_forward + 3 * norm
    )
    assert network.count_params() == layers + 37_000 * width == pytest.approx(published, rel=0.035)
    blocks = [*network.encoder.blocks, *network.decoder.blocks]
    assert [(b.num_heads, b.normalize_first) for b in blocks] == [(heads, False)] * 12


@pytest.mark.rehearsal
def test_base_trains_and_exports(tokenizer, tmp_path):
    model = kx.Translator(tokenizer, "base")
    model.compile(learning_rate=1e-4, run_eagerly=True)
    losses = model.fit(model.dataset(["abc de"], ["fg hij"]), epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.export(tmp_path / "base.onnx", format="onnx")
    shortlist = (len(tokenizer) + 2 * 4 * 512) * 512  # The table in bytes, and two square matrices.
    size = (tmp_path / "base.onnx").stat().st_size - shortlist
    assert size < 1.02 * 4 * model.network.count_params()
