"""What `/metrics` reports. Labels hold only the names of routes and models, never a user's text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from keras_xformer.generation.jobs import Job
from keras_xformer.runtime.memory import give_back_memory

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    """Those of one server."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, label: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, text, [label], buckets=buckets, registry=registry)

        self.requests = Counter(
            "kx_requests",
            "Finished requests. 499 is a hang-up.",
            ["route", "status"],
            registry=registry,
        )
        self.tokens = Counter(
            "kx_tokens", "Prompt, cached and new tokens.", ["model", "kind"], registry=registry
        )
        self.queue = Gauge("kx_queue", "Requests that wait or run.", ["model"], registry=registry)
        self.cache_bytes = Gauge(
            "kx_cache_bytes", "Memory kept for next turns.", ["model"], registry=registry
        )
        self.seconds = histogram("kx_request_seconds", "To a reply's end.", "route", _SECONDS)
        self.first_token = histogram("kx_first_token_seconds", "Queue included.", "model", _SECONDS)
        self.batch_rows = histogram("kx_batch_rows", "Of each batch or step.", "model", _ROWS)


class GenerationMetrics:
    """The `scheduler.Observer` of the language model with this name."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self._metrics, self._name = metrics, name

    def stepped(self, rows: int) -> None:
        self._metrics.batch_rows.labels(self._name).observe(rows)

    def began(self, seconds_to_first_token: float) -> None:
        self._metrics.first_token.labels(self._name).observe(seconds_to_first_token)

    def ended(self, job: Job) -> None:
        prompt, new = len(job.completion.prompt), len(job.completion.new)
        # A stranger can plant guesses at how a plain text begins, and would see here which was hit.
        is_told = job.claim.is_chat or isinstance(job.claim.cache_key, str)
        cached = job.cached_tokens if is_told else 0
        for kind, count in {"prompt": prompt, "cached": cached, "new": new}.items():
            self._metrics.tokens.labels(self._name, kind).inc(count)

    def kept(self, cache_bytes: int) -> None:
        self._metrics.cache_bytes.labels(self._name).set(cache_bytes)

    def rested(self) -> None:
        give_back_memory()
