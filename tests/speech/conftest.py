import pytest


@pytest.fixture(autouse=True)
def _hearing_any_sound(request, monkeypatch):
    """Silero's model soon sees through made-up words, so loudness stands in for it."""
    if "silero" not in request.fixturenames:
        chances = "keras_xformer.inputs.silero.speech_chances"
        monkeypatch.setattr(chances, lambda frames: 1.0 * (frames.std(axis=1) > 0.02))


@pytest.fixture
def silero():
    """A test that asks for this gets the real model."""
