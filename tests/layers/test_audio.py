"""The spectrogram against NumPy's Fourier transform, and padding against its absence."""

import keras
import numpy as np
import pytest
import tones
from marks import rehearsed_on_jax
from support import array, assert_close, normal, randomize

import keras_xformer as kx
from keras_xformer.layers.audio import mel_filters

ROWS = [normal(797), 0.01 * normal(1201), normal(3)]


def decibels(samples, frames):
    """At 8,000 samples a second: frames of 200 that begin every 80."""
    mirrored = np.pad(samples.astype(float), 100, "reflect")
    pieces = np.stack([mirrored[80 * i : 80 * i + 200] for i in range(frames)])
    power = np.abs(np.fft.rfft(pieces * np.hanning(201)[:-1])) ** 2
    return 10 * np.log10(np.maximum(power @ mel_filters(23, 8000, 101), 1e-10))


def test_a_spectrogram_with_padding():
    layer, batch = kx.LogMelSpectrogram(23, 8000, dynamic_range=15), tones.padded(ROWS, 1300)
    found, mask = array(layer(batch)), array(layer.compute_mask(batch))
    assert mask.sum(axis=1).tolist() == [10, 16, 1]
    for row, samples, count in zip(found, ROWS, mask.sum(axis=1), strict=True):
        levels = decibels(np.pad(samples, (0, 400)), count)
        assert_close(row[:count], np.maximum(levels - levels.max(), -15) / 7.5 + 1, 1e-3)
        assert not row[count:].any()
    silence = np.zeros((1, 200), "float32")
    assert np.isfinite(array(layer(silence))).all()
    assert array(layer.compute_mask(silence)).tolist() == [[True, False, False]]


@rehearsed_on_jax
def test_a_spectrogram_of_fixed_length(policy):
    policy("mixed_bfloat16")  # Only its result is rounded.
    layer = kx.LogMelSpectrogram(23, 8000, dynamic_range=80, normalize=False, num_samples=1280)
    samples = np.sin(np.arange(1270) / 3).astype("float32")
    levels = decibels(np.pad(samples, (0, 10)), 16)
    found = keras.ops.cast(layer(samples[None]), "float32")
    assert_close(found, [np.maximum(levels, levels.max() - 80) / 40 + 1], 0.01)


@rehearsed_on_jax
def test_padding_changes_nothing_in_a_functional_model(tmp_path):
    samples = keras.Input((None,))
    x = kx.SpecAugment()(kx.LogMelSpectrogram(23, 8000)(samples))
    x = kx.EncoderBlock(1, 5)(kx.FrameConvolution(7, 2)(kx.FrameConvolution(5, 3)(x)))
    model = randomize(keras.Model(samples, keras.layers.GlobalAveragePooling1D()(x)))
    together = model(tones.padded(ROWS[:2]))
    assert_close(model(ROWS[0][None]), together[:1], 1e-4)
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(tones.padded(ROWS[:2])), together)


@rehearsed_on_jax
def test_the_network_of_the_presets_in_a_file_and_in_half_precision(tmp_path, policy):
    def network():
        return randomize(kx.SpeechEncoderDecoder(10, 1, 6, 2, 11, sample_rate=8000))

    model, inputs = network(), [tones.padded(ROWS[:2]), np.array([[1, 5, 6], [1, 7, 0]])]
    expected = model(inputs)
    assert_close(model([ROWS[0][None], inputs[1][:1]]), expected[:1], 1e-4)
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(inputs), expected, 0)
    policy("mixed_float16")
    assert_close(keras.ops.cast(network()(inputs), "float32"), expected, 0.02)


@rehearsed_on_jax
def test_masking_keeps_to_its_shares():
    layer, ones = kx.SpecAugment(0.2, 0.1), np.ones((64, 100, 50), "float32")
    mask = np.broadcast_to(np.arange(100) < 40, (64, 100))
    assert_close(layer(ones, mask=mask), ones, 0)
    is_hidden = array(layer(ones, mask=mask, training=True)) == 0
    frames, bins = is_hidden.all(axis=2), is_hidden.all(axis=1)
    assert (is_hidden == frames[:, :, None] | bins[:, None]).all()
    assert 4 < frames.sum(axis=1).max() <= 8
    assert not frames[:, 40:].any()
    assert 10 < bins.sum(axis=1).max() <= 20
    assert len(np.unique(bins, axis=0)) > 50


def test_wrong_arguments():
    with pytest.raises(ValueError, match="multiple of 100"):
        kx.LogMelSpectrogram(sample_rate=22050)
    with pytest.raises(ValueError, match="mean of any channels"):
        kx.LogMelSpectrogram()(normal(1, 400, 2))
