"""The loaded models, each with its queue."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from keras_xformer._extras import import_extra
from keras_xformer.generation.scheduler import Scheduler
from keras_xformer.serving.batching import Batcher
from keras_xformer.serving.errors import ApiError
from keras_xformer.serving.metrics import GenerationMetrics, Metrics
from keras_xformer.serving.settings import MAX_CHARACTERS, Settings
from keras_xformer.tasks import TASKS


class Served:
    """A model under the name that requests give."""

    def __init__(self, name: str, model: Any, settings: Settings, metrics: Metrics) -> None:
        self.name, self.model, self.task = name, model, TASKS[model.task]
        for module in self.task.serving_needs:
            import_extra(module, f"Serving {name}")
        self.reads_files = self.task.reads != "text"
        self.max_body_mb = settings.max_upload_mb if self.reads_files else settings.max_body_mb
        self.batcher = Batcher(settings.batch_size, metrics.batch_rows.labels(name).observe)
        self.chats = self.task.can_chat and bool(model.tokenizer.chat_template)
        self.scheduler = None
        if self.task.can_chat:
            limits = settings.batch_size, settings.cache_mb * 10**6
            observer = GenerationMetrics(metrics, name)
            opening = model.chat_opening() if self.chats else []
            self.scheduler = Scheduler(model.host_decoder(), *limits, observer, opening)
        self.ranks = bool(getattr(model, "can_rank", False))
        self.requests = 0  # That wait or run.
        self._created = int(time.time())
        metrics.queue.labels(name).set_function(lambda: self.requests)

    def description(self) -> dict[str, Any]:
        """Its entry in `/v1/models`: OpenAI's fields, and then ours."""
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "keras_xformer",
            "task": self.task.name,
            "reads": self.task.reads,
            "max_length": self.model.max_length if self.model.has_tokenizer else None,
            "max_body_mb": self.max_body_mb,
            "spoken_languages": sorted(getattr(self.model, "languages", ())),
            "generates": self.task.can_chat,
            "chats": self.chats,
            "ranks": self.ranks,
            "reranks": bool(getattr(self.model, "activation", None)),
            "pairs": bool(getattr(self.model, "pairs", False)),
            "document_formats": list(self.task.document_formats),
            "reads_whole": bool(getattr(self.model, "reads_whole", False)),
        }


class Service:
    """All that the routes share."""

    def __init__(self, models: Mapping[str, Any], settings: Settings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.models = {x: Served(x, model, settings, self.metrics) for x, model in models.items()}

    def close(self) -> None:
        for served in self.models.values():
            served.batcher.workers.close()
            if served.scheduler:
                served.scheduler.close()

    def max_body_mb(self, takes_files: bool) -> int:
        """For a route, before the body has said which model it is for."""
        if not takes_files:
            return self.settings.max_body_mb
        return max(served.max_body_mb for served in self.models.values())

    def named(self, name: str) -> Served:
        """A name is only ever looked up. Nothing is loaded for a request."""
        if name not in self.models:
            message = f"There is no model {name!r:.100}. The server has {', '.join(self.models)}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.models[name]

    @contextlib.contextmanager
    def admitted(
        self, name: str | None, suits: Callable[[Served], bool] = lambda _: True
    ) -> Iterator[Served]:
        """A request's model, with a place in its queue. `suits` says which the route can use."""
        served = self._chosen(name, suits)
        if served.requests >= self.settings.max_queue:
            message = f"{served.name} has {served.requests:,} requests already. Try again soon."
            raise ApiError(429, message, code="queue_full")
        served.requests += 1
        try:
            yield served
        finally:
            served.requests -= 1

    def _chosen(self, name: str | None, suits: Callable[[Served], bool]) -> Served:
        suited = [served.name for served in self.models.values() if suits(served)]
        if name is None:  # A language model goes before a translator that suits the route too.
            suited = [x for x in suited if self.models[x].task.can_chat] or suited
        if name is None and len(suited) != 1:
            choices = f"Give `model`: one of {', '.join(suited)}."
            raise ApiError(400, choices if suited else "No model suits this route.", "model")
        served = self.named(suited[0] if name is None else name)
        if served.name not in suited:
            message = f"{name} is a model for '{served.task.name}'. Send its inputs to /v1/predict."
            if served.scheduler and not served.chats:
                message = f"{name} has no chat template. Use /v1/completions or /v1/predict."
            raise ApiError(400, message, "model")
        return served

    def check_count(self, inputs: Sequence[Any], field: str, noun: str) -> None:
        if len(inputs) > self.settings.max_inputs:
            limit = f"a request may have {self.settings.max_inputs:,}"
            raise ApiError(413, f"`{field}` has {len(inputs):,} {noun}, but {limit}.", field)

    def check_size(self, inputs: Sequence[Any], field: str) -> None:
        """Of texts, or of pairs of them."""
        self.check_count(inputs, field, "texts")
        if any(len(x if isinstance(x, str) else "".join(x)) > MAX_CHARACTERS for x in inputs):
            raise ApiError(413, f"A text may have {MAX_CHARACTERS:,} characters.", field)

    def check_new_tokens(self, count: int, field: str) -> None:
        if count > self.settings.max_tokens:
            message = f"`{field}` may be at most {self.settings.max_tokens:,} on this server."
            raise ApiError(400, message, field)
