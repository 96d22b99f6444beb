"""The scripts and styles that the server's, the browser's and the attention page share."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_IN_WHEEL, _IN_CHECKOUT = _PACKAGE / "shared_page", _PACKAGE.parent / "export/web/page/shared"

SHARED_FOLDER = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_CHECKOUT
