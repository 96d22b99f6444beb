"""What a checkpoint's files say about each task's head, and what ours say when they are saved."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from keras_xformer.pretrained.sentence_modules import (
    ReadJson,
    cross_encoder_config,
    read_cross_encoder,
    read_modules,
)
from keras_xformer.pretrained.whisper_settings import generation_settings, transcriber_arguments
from keras_xformer.tasks.specs.examples import Data


class TaskHead:
    """Between a task's arguments and a checkpoint's config. This base takes nothing from it."""

    defaults: ClassVar[dict[str, Any]] = {}  # Arguments of any model from a checkpoint.

    def can_use(self, config: Mapping[str, Any]) -> bool:
        """Whether the head of a checkpoint that has the task's `architecture` suits the task."""
        return True

    def arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        """The arguments of the model that a checkpoint gives. It is not asked for a new head."""
        return {}

    def config(self, model: Any) -> dict[str, Any]:
        """The way back: what a checkpoint's config must say about the model's head."""
        return {}

    def generation_settings(self, model: Any) -> dict[str, Any]:
        """The same for its generation config, beyond the search's own options and rules."""
        return {}

    def is_kept_for(self, config: Mapping[str, Any], data: Data) -> bool:
        """Whether `train` goes on with a checkpoint's head, and does without `head_arguments`."""
        return False


class _Translation(TaskHead):
    def arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        if config.get("model_type") not in ("marian", "m2m_100"):
            return {}
        return {"by_sentence": True, "learned": {"by_sentence": True}}


class _Transcription(TaskHead):
    def arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        return transcriber_arguments(config, read)

    def generation_settings(self, model: Any) -> dict[str, Any]:
        return generation_settings(model)


class _Tagging(TaskHead):
    def arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        return {"labels": _labels(config), "exact_tags": True}

    def config(self, model: Any) -> dict[str, Any]:
        return _labels_config(model.labels)


class _Classes(TaskHead):
    def can_use(self, config: Mapping[str, Any]) -> bool:
        return config.get("problem_type") != "regression"

    def arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        labels = _labels(config)
        is_multi_label = config.get("problem_type") == "multi_label_classification"
        return {"labels": labels, "multi_label": is_multi_label or len(labels) == 1}

    def config(self, model: Any) -> dict[str, Any]:
        kind = "multi" if model.multi_label else "single"
        return _labels_config(model.labels) | {"problem_type": f"{kind}_label_classification"}


class _ImageClassification(_Classes):
    def arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        labels = _labels(config)
        return super().arguments(config, read) | {"repeats_labels": len({*labels}) < len(labels)}


class _Classification(_Classes):
    def arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        arguments, labels = super().arguments(config, read), _labels(config)
        if len(labels) == 1:
            arguments |= {"pairs": None, **read_cross_encoder(config, read)}
        elif any(label.lower().startswith("entail") for label in labels):
            arguments["pairs"] = None
        return arguments

    def config(self, model: Any) -> dict[str, Any]:
        config = super().config(model)
        return config | (cross_encoder_config(model.activation) if model.activation else {})

    def is_kept_for(self, config: Mapping[str, Any], data: Data) -> bool:
        """A reranker's is kept for labels of 0 and 1."""
        is_reranker = _has_one_output(config) and self.can_use(config)
        return is_reranker and all(isinstance(x, float) or x in ("0", "1") for x in data[1])


class _Embedding(TaskHead):
    def arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        return read_modules(read)


class _Regression(TaskHead):
    def can_use(self, config: Mapping[str, Any]) -> bool:
        return _has_one_output(config)

    def arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        return {"standardize": False}

    def config(self, model: Any) -> dict[str, Any]:
        config = _labels_config(["value"]) | cross_encoder_config("linear")
        return config | {"problem_type": "regression"}


class _Answering(TaskHead):
    defaults: ClassVar = {"max_length": 384}  # What SQuAD's models are trained on.


class _Filling(TaskHead):
    defaults: ClassVar = {"mask_rate": 0.15}  # BERT's.

    def can_use(self, config: Mapping[str, Any]) -> bool:
        """Many configs name this head without its weights. A new head takes any that are there."""
        return False


_BY_TASK = {
    "translate": _Translation(),
    "transcribe": _Transcription(),
    "tag": _Tagging(),
    "classify": _Classification(),
    "embed": _Embedding(),
    "regress": _Regression(),
    "answer": _Answering(),
    "fill": _Filling(),
    "classify-image": _ImageClassification(),
}


def task_head(task: str) -> TaskHead:
    """That of the task with this name. A task needs a class here only to change a default."""
    return _BY_TASK.get(task, TaskHead())


def _has_one_output(config: Mapping[str, Any]) -> bool:
    return len(config.get("id2label") or ()) == 1


def _labels(config: Mapping[str, Any]) -> list[str]:
    """The names of a head's outputs, as transformers reads them."""
    names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(2)}
    return [names[key] for key in sorted(names, key=int)]


def _labels_config(labels: Sequence[str]) -> dict[str, Any]:
    """The way back from `_labels`."""
    return {
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }
