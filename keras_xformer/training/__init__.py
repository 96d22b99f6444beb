"""Losses, metrics, schedules and batches for `model.fit`."""

from keras_xformer.training.losses import TokenCrossentropy
from keras_xformer.training.metrics import Perplexity, TokenAccuracy
from keras_xformer.training.schedules import TransformerSchedule

__all__ = ["Perplexity", "TokenAccuracy", "TokenCrossentropy", "TransformerSchedule"]
