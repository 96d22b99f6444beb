"""Pictures and recordings that come inside a JSON body."""

import base64
import re
from collections.abc import Sequence
from typing import Any

from keras_xformer.serving.errors import ApiError

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_A_FILE = "must be a file's contents, in base64 or as a data URL. No path or URL is opened."


def decoded_files(inputs: Sequence[Any], field: str) -> list[bytes]:
    """The contents of each. As bytes, none of them can be taken for a path."""
    files = []
    for index, given in enumerate(inputs):
        if (data := _decoded(given)) is None:
            raise ApiError(400, f"`{field}.{index}` {_NOT_A_FILE}", f"{field}.{index}")
        files.append(data)
    return files


def _decoded(given: Any) -> bytes | None:
    """Lines may be wrapped, as the `base64` command writes them."""
    if not isinstance(given, str):
        return None
    if head := _DATA_URL.match(given):
        given = given[head.end() :]
    try:
        digits = given.encode("ascii").translate(_FROM_URL_SAFE, delete=b"\r\n")
        return base64.b64decode(digits, validate=True)
    except ValueError:
        return None
