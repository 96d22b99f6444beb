import pytest

from keras_xformer.inputs.voice import VoiceDetector


@pytest.fixture(autouse=True)
def _hearing_any_sound(request, monkeypatch):
    """Silero's model soon sees through made-up words, so loudness stands in for it."""
    if "silero" not in request.fixturenames:
        monkeypatch.setattr(VoiceDetector, "_chances", lambda _, x: 1.0 * (x.std(axis=1) > 0.02))


@pytest.fixture
def silero():
    """A test that asks for this gets the real model."""
