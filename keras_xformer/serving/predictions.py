"""The routes that answer each input at once: `/v1/predict`, `/v1/embeddings`, `/v1/rerank`."""

import asyncio
import base64
import json
import math
from typing import Any

from keras_xformer.inputs.texts import InputError, count_characters, truncating
from keras_xformer.lazy_numpy import Floats
from keras_xformer.serving.errors import ApiError, body_too_large, naming_input
from keras_xformer.serving.schemas import EmbeddingRequest, PredictRequest, RerankRequest
from keras_xformer.serving.service import Served, Service
from keras_xformer.serving.settings import MAX_SEQUENCES
from keras_xformer.serving.uploads import decoded_files

_MAX_RESULTS = 250_000


async def predict(service: Service, body: PredictRequest) -> dict[str, Any]:
    """For each input, what `keras-xformer predict --json` writes."""
    with service.admitted(body.model) as served:
        task, model, options = served.task, served.model, body.options.model_dump(exclude_none=True)
        truncate = False if served.reads_files else options.pop("truncate", False)
        check_options(service, served, options)
        given = await _checked_inputs(service, served, body.inputs)
        if (count := task.count_results(model, given, options)) > _MAX_RESULTS:
            limit = f"a reply may have {_MAX_RESULTS:,}. Send fewer inputs, or lower `top_k`"
            raise ApiError(413, f"The request asks for {count:,} results, but {limit}.", "inputs")
        is_seeded = task.is_seeded(model, options)

        def answer(inputs: list[Any], earlier: int) -> list[Any]:
            numbering = {"first_row": earlier} if is_seeded else {}
            size = service.settings.batch_size
            with truncating(truncate):
                results = task.predict(model, inputs, batch_size=size, **options, **numbering)
            return [value for _, value in results]

        # A seeded sample depends on the other texts of its call, so it shares none.
        key = object() if is_seeded else json.dumps([truncate, options])
        advice = None if served.reads_files else "Split it, or set the option `truncate`."
        with naming_input("inputs", advice):
            results = await served.batcher.run(key, answer, given)
        return {"model": served.name, "results": results}


async def _checked_inputs(service: Service, served: Served, inputs: list[Any]) -> list[Any]:
    """Texts and pairs as they are, and files as their bytes."""
    # The body was read up to the limit of whichever model takes most.
    if sum(map(count_characters, inputs)) > served.max_body_mb * 10**6:
        raise body_too_large(served.max_body_mb)
    if served.reads_files:
        service.check_count(inputs, "inputs", "files")
        return await asyncio.to_thread(decoded_files, inputs, "inputs")
    service.check_size(inputs, "inputs")
    if not (served.task.reads_pairs or all(isinstance(x, str) for x in inputs)):
        raise ApiError(400, f"A model for '{served.task.name}' takes texts, not pairs.", "inputs")
    return inputs


def check_options(service: Service, served: Served, options: dict[str, Any]) -> None:
    """They must suit the model's task, and keep to the server's limits."""
    for name, value in options.items():
        field = f"options.{name}"
        if name not in served.task.predict_options:
            message = f"`{name}` does not apply to a model for '{served.task.name}'."
            raise ApiError(400, message, field, "unsupported_parameter")
        if name in ("max_new_tokens", "min_new_tokens"):
            service.check_new_tokens(value, field)
        if name in ("num_beams", "num_return_sequences") and value > MAX_SEQUENCES:
            raise ApiError(400, f"`{field}` may be at most {MAX_SEQUENCES} on a server.", field)


async def embeddings(service: Service, body: EmbeddingRequest) -> dict[str, Any]:
    """A vector for each text, as in OpenAI's API."""
    with service.admitted(body.model, lambda served: served.task.gives_vectors) as served:
        model, texts = served.model, [body.input] if isinstance(body.input, str) else body.input
        service.check_size(texts, "input")
        service.check_size([body.prompt or ""], "prompt")

        def answer(texts: list[str], _: int) -> list[tuple[Floats, int]]:
            size = service.settings.batch_size
            with truncating(body.truncate):
                vectors, counts = model.embed_and_count(
                    texts, prompt=body.prompt, dimensions=body.dimensions, batch_size=size
                )
            return list(zip(vectors, counts, strict=True))

        with naming_input("input", "Split it, or set `truncate`."):
            key = ("vectors", body.prompt, body.dimensions, body.truncate)
            results = await served.batcher.run(key, answer, texts)
    vectors, counts = zip(*results, strict=True)

    def encoded(vector: Floats) -> Any:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    service.metrics.tokens.labels(served.name, "prompt").inc(tokens := sum(counts))
    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(vectors)
        ],
        "model": served.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


async def rerank(service: Service, body: RerankRequest) -> dict[str, Any]:
    """The documents by their relevance to the query, best first, as in Cohere's API."""
    with service.admitted(body.model, lambda served: served.ranks) as served:
        documents = [x if isinstance(x, str) else x.text for x in body.documents]
        service.check_size([body.query], "query")
        service.check_size(documents, "documents")

        def answer(pairs: list[tuple[str, str]], _: int) -> list[float]:
            with truncating(body.truncate):
                return _relevance(served.model, pairs, service.settings.batch_size)

        with naming_input("documents", "Split it, or set `truncate`.", {"Query": "query"}):
            pairs = [(body.query, document) for document in documents]
            scores = await served.batcher.run(("relevance", body.truncate), answer, pairs)
    results = []
    for index in sorted(range(len(scores)), key=lambda i: -scores[i])[: body.top_n]:
        document = {"document": {"text": documents[index]}} if body.return_documents else {}
        score = scores[index] if math.isfinite(scores[index]) else None  # For a blank text.
        results.append({"index": index, "relevance_score": score, **document})
    return {"model": served.name, "results": results}


def _relevance(model: Any, pairs: list[tuple[str, str]], batch_size: int) -> list[float]:
    """A reranker's error names only a pair. If its query fails alone, it is the query's."""
    try:
        return list(model.relevance(pairs, batch_size=batch_size).tolist())
    except InputError as error:
        try:
            model.relevance([(pairs[error.index][0], "")])
        except InputError as own:
            raise InputError("Query", 0, own.problem, own.size) from None
        if error.noun == "Pair":
            size = f"with the query {error.size}"
            raise InputError("Pair", error.index, error.problem, size) from None
        raise
