"""Losses, metrics, schedules, batches and callbacks for `model.fit`."""

from keras_xformer.training.losses import TokenCrossentropy
from keras_xformer.training.metrics import Perplexity, TokenAccuracy
from keras_xformer.training.runs import TrainingRun
from keras_xformer.training.schedules import TransformerSchedule
from keras_xformer.training.scores import TaskScores

__all__ = [
    "Perplexity",
    "TaskScores",
    "TokenAccuracy",
    "TokenCrossentropy",
    "TrainingRun",
    "TransformerSchedule",
]
