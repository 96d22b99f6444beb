"""The files of the page on which the models can be tried."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from keras_xformer._pages import SHARED_FOLDER

_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_POLICY = "default-src 'self'; img-src data: blob:; media-src blob:; frame-ancestors 'none'"
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
}

PAGE_FILES = {
    "/": Path(__file__).with_name("page.html"),
    "/page.js": Path(__file__).with_name("page.js"),
    **{f"/{file.name}": file for file in SHARED_FOLDER.iterdir() if file.suffix in _TYPES},
}


async def page_file(request: Request) -> Response:
    """One of `PAGE_FILES`."""
    file = PAGE_FILES[request.scope["path"]]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[file.suffix])
