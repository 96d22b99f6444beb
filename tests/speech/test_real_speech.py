"""Whisper and Silero's model on the LibriVox sentences of Debian's pocketsphinx-testdata."""

import re
from pathlib import Path

import jiwer
import numpy as np
import pytest

import keras_xformer as kx
from keras_xformer.inputs.audio import samples_of
from keras_xformer.tasks.transcribe import normalized

FOLDER, RATE = Path("/usr/share/pocketsphinx/test/data/librivox"), 16_000

pytestmark = [pytest.mark.hub, pytest.mark.skipif(not FOLDER.exists(), reason="not installed")]


def test_a_long_recording_with_silence_noise_and_a_quiet_speaker(silero):
    lines = re.findall(r"<s> (.*) </s> \((.*)\)", (FOLDER / "transcription").read_text())
    pieces, starts = [np.zeros(35 * RATE)], []
    gains, pauses = (1, 0.05, 1, 0.05, 1, 1, 1), (0.3, 1, 20, 0.5, 3, 0.3, 40)
    for (_, name), gain, pause in zip(lines := lines + lines[:2], gains, pauses, strict=True):
        starts.append(sum(map(len, pieces)) / RATE + 0.2)
        pieces += [gain * samples_of(FOLDER / f"{name}.wav", RATE), np.zeros(int(pause * RATE))]
    samples = np.concatenate(pieces)
    samples += np.random.default_rng(0).normal(0, 0.0003, len(samples))

    (found,) = kx.from_pretrained("openai/whisper-base").transcribe([(samples, RATE)])
    assert found.language == "en"
    assert jiwer.wer(" ".join(text for text, _ in lines), normalized(found.text)) < 0.1
    assert all(min(abs(x.start - start) for x in found.segments) < 0.5 for start in starts)
    assert all(x.end - x.start <= 7 and len(x.text) <= 84 for x in found.segments)
