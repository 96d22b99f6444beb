"""The routes, and their OpenAPI description."""

from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from keras_xformer import __version__
from keras_xformer.serving import completions, documents, predictions, responses, schemas
from keras_xformer.serving.access import OPEN_PATHS, Access
from keras_xformer.serving.encoding import Events, NamedEvents
from keras_xformer.serving.errors import ApiError, as_api_error
from keras_xformer.serving.exchange import Exchange, Handler, error_response
from keras_xformer.serving.page import PAGE_FILES, page_file
from keras_xformer.serving.response_schemas import ResponseRequest
from keras_xformer.serving.service import Service
from keras_xformer.serving.transcriptions import FormExchange, TranscriptionRequest, transcriptions

_POSTS: dict[str, tuple[type[schemas.Body], Handler]] = {
    "/v1/chat/completions": (schemas.ChatRequest, completions.chat),
    "/v1/completions": (schemas.CompletionRequest, completions.completions),
    "/v1/responses": (ResponseRequest, responses.respond),
    "/v1/embeddings": (schemas.EmbeddingRequest, predictions.embeddings),
    "/v1/rerank": (schemas.RerankRequest, predictions.rerank),
    "/v1/translate_document": (schemas.DocumentRequest, documents.translate_document),
    "/v1/audio/transcriptions": (TranscriptionRequest, transcriptions),
    "/v1/predict": (schemas.PredictRequest, predictions.predict),
}
_EVENTS = {"/v1/responses": NamedEvents}
_EXCHANGES = {"/v1/audio/transcriptions": FormExchange}
_TAKING_FILES = {"/v1/predict", *_EXCHANGES}


def create_app(service: Service, is_local: bool) -> Starlette:
    """The ASGI application. `is_local` says that it listens on a loopback address alone."""
    routes = []
    for path, parts in _POSTS.items():
        megabytes = service.max_body_mb(takes_files=path in _TAKING_FILES)
        kind = _EXCHANGES.get(path, Exchange)
        exchange = kind(service, path, *parts, _EVENTS.get(path, Events), megabytes)
        routes.append(Route(path, exchange, methods=["POST"]))
    routes += [Route(path, handler) for path, handler in _GETS.items()]
    routes += [Route(path, page_file) for path in PAGE_FILES]
    routes.append(Route("/openapi.json", _openapi))
    routes.append(Route("/v1/responses/{id}", _stored_response, methods=["GET", "DELETE"]))
    middleware = [Middleware(Access, service, is_local)]
    if origins := service.settings.allow_origin:
        cors = Middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"])
        middleware.insert(0, cors)
    handlers: Any = {HTTPException: _refused, ApiError: _refused}
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)
    app.state.service = service
    return app


async def _models(request: Request) -> Response:
    """The loaded models."""
    served = request.app.state.service.models.values()
    return JSONResponse({"object": "list", "data": [model.description() for model in served]})


async def _model(request: Request) -> Response:
    """One of them."""
    return JSONResponse(request.app.state.service.named(request.path_params["model"]).description())


async def _health(request: Request) -> Response:
    """Answers once every model is loaded."""
    return JSONResponse({"status": "ok"})


async def _metrics(request: Request) -> Response:
    """Prometheus's text format."""
    text = generate_latest(request.app.state.service.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


_GETS = {
    "/v1/models": _models,
    "/v1/models/{model:path}": _model,
    "/health": _health,
    "/metrics": _metrics,
}


async def _stored_response(request: Request) -> Response:
    raise ApiError(404, "The server stores no response. Keep the one that it returned.")


async def _refused(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error))
    response = error_response(ApiError(error.status_code, f"{error.detail}. See /openapi.json."))
    response.headers.update(error.headers or {})
    return response


async def _openapi(request: Request) -> Response:
    references, definitions = models_json_schema(
        [(schema, "validation") for schema, _ in _POSTS.values()],
        ref_template="#/components/schemas/{model}",
    )
    results = {
        "200": {"description": "The result."},
        "4XX": {"description": "An `error`, with its `message`, `type`, `param` and `code`."},
    }
    paths: dict[str, Any] = {}
    for path, (schema, post) in _POSTS.items():
        media_type = _EXCHANGES.get(path, Exchange).media_type
        content = {media_type: {"schema": references[schema, "validation"]}}
        body = {"required": True, "content": content}
        paths[path] = {"post": {"summary": post.__doc__, "requestBody": body, "responses": results}}
    for path, get in _GETS.items():
        operation: dict[str, Any] = {"summary": get.__doc__, "responses": results}
        if "{model" in path:
            name = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [name]
        if path in OPEN_PATHS:
            operation["security"] = []
        paths[path.replace(":path", "")] = {"get": operation}
    key = {"key": {"type": "http", "scheme": "bearer"}}
    return JSONResponse(
        {
            "openapi": "3.1.0",
            "info": {"title": "keras-xformer serve", "version": __version__},
            "paths": paths,
            "components": {"schemas": definitions["$defs"], "securitySchemes": key},
            "security": [{"key": []}] if request.app.state.service.settings.api_key else [],
        }
    )
