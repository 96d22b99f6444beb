"""Who may call: the holder of an API key, and no page of another site."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from keras_xformer.serving.errors import ApiError
from keras_xformer.serving.exchange import error_response
from keras_xformer.serving.page import PAGE_FILES
from keras_xformer.serving.service import Service
from keras_xformer.serving.settings import CLIENT

# These hold nothing about the models. The page must load before it can ask for the key.
OPEN_PATHS = frozenset({*PAGE_FILES, "/health", "/openapi.json"})


class Access:
    """ASGI middleware. `is_local` says that the server listens on a loopback address alone."""

    def __init__(self, app: ASGIApp, service: Service, is_local: bool) -> None:
        self._app, self._service, self._settings = app, service, service.settings
        # Another site can point a name of its own at this machine. A key would stop it too.
        self._checks_host = is_local and not self._settings.api_key
        self._hosts = {_host_name(x.partition("://")[2]) for x in self._settings.allow_origin}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            self._service.metrics.requests.labels("refused", refusal.status).inc()
            await error_response(refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers, allowed = Headers(scope=scope), self._settings.allow_origin
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        # A browser sends some requests without asking first, so CORS headers alone stop nothing.
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & {*allowed}:
            return ApiError(403, "Pages of other origins may not call. See --allow-origin.")
        if self._checks_host and not self._is_own(_host_name(host)):
            return ApiError(403, "The Host header names another machine. See --allow-origin.")
        if (keys := self._settings.api_key) and scope["path"] not in OPEN_PATHS:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            sent = given.strip().encode("latin-1")
            matches = [hmac.compare_digest(sent, key.encode()) for key in keys]
            if scheme.lower() != "bearer" or not any(matches):
                message = "Send the API key, as `Authorization: Bearer KEY`."
                return ApiError(401, message, code="invalid_api_key")
            CLIENT.set(matches.index(True))
        return None

    def _is_own(self, name: str) -> bool:
        """An address in digits cannot have been pointed anywhere."""
        try:
            ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            return name == "localhost" or name.endswith(".localhost") or name in self._hosts
        return True


def _host_name(host: str) -> str:
    return re.sub(r":\d*$", "", host).lower()
