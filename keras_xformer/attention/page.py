"""Attention as one HTML page that needs no other file and no network."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_xformer._pages import SHARED_FOLDER
from keras_xformer.attention.collecting import View

_FOLDER = Path(__file__).parent
_STYLES = [SHARED_FOLDER / "base.css", _FOLDER / "page.css"]


def page_html(
    text: str,
    windows: Sequence[Mapping[str, View[Any]]],
    notes: Sequence[str],
    model: str = "",
    specials: Mapping[str, str] | None = None,
    is_shifted: bool = True,
) -> str:
    """The page for tokens.

    Args:
        text: To quote at the top.
        windows: The views of each, whose layers `Plan.pack` has made.
        notes: On what is reduced or left out.
        model: What the model is called.
        specials: The meanings of special tokens, by their names.
        is_shifted: Whether a translator's rows are named after the tokens that they write.
    """
    views = [{kind: view._asdict() for kind, view in window.items()} for window in windows]
    data = {"specials": specials or {}, "is_shifted": is_shifted, "windows": views}
    about = {"text": text, "notes": notes, "model": model}
    return _html("tokens.html", [], ["tokens.js", "matrix.js", "page.js"], about | data)


def patches_html(text: str, data: Mapping[str, Any], notes: Sequence[str], model: str) -> str:
    """The page for an image, whose `data` comes from `overlay.page_data`."""
    about = {"text": text, "notes": notes, "model": model}
    return _html("patches.html", ["patches.css"], ["patches.js"], {**about, **data})


def _html(body: str, styles: list[str], scripts: list[str], data: Mapping[str, Any]) -> str:
    """Each script follows those that it imports. They become one module, so names must differ."""
    own = [_FOLDER / name for name in ("menus.js", "weights.js", *scripts)]
    script = re.sub(r"^import .*\n", "", _joined([SHARED_FOLDER / "dom.js", *own]), flags=re.M)
    html = _joined([_FOLDER / "page.html"]).replace("@BODY@", _joined([_FOLDER / body]))
    html = html.replace("@STYLE@", _joined([*_STYLES, *(_FOLDER / name for name in styles)]))
    html = html.replace("@SCRIPT@", script)
    # With no "<" left in it, the data cannot end its script element. It may hold these markers.
    return html.replace("@DATA@", json.dumps(data).replace("<", "\\u003c"))


def _joined(files: Sequence[Path]) -> str:
    return "\n".join(file.read_text(encoding="utf-8") for file in files)
