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
# Each comes after those that it imports. They become one module, so their names must differ.
_SCRIPTS = [
    SHARED_FOLDER / "dom.js",
    *(_FOLDER / f"{name}.js" for name in ("weights", "tokens", "matrix", "page")),
]


def page_html(
    text: str,
    windows: Sequence[Mapping[str, View[Any]]],
    notes: Sequence[str],
    model: str = "",
    specials: Mapping[str, str] | None = None,
    is_shifted: bool = True,
) -> str:
    """The whole page.

    Args:
        text: To quote at the top.
        windows: The views of each, whose layers `Plan.pack` has made.
        notes: On what is reduced or left out.
        model: What the model is called.
        specials: The meanings of special tokens, by their names.
        is_shifted: Whether a translator's rows are named after the tokens that they write.
    """
    views = [{kind: view._asdict() for kind, view in window.items()} for window in windows]
    about = {"text": text, "notes": notes, "model": model, "specials": specials or {}}
    # With no "<" left in it, the data cannot end its script element.
    data = json.dumps({**about, "is_shifted": is_shifted, "windows": views}).replace("<", "\\u003c")
    script = re.sub(r"^import .*\n", "", _joined(_SCRIPTS), flags=re.MULTILINE)
    html = _joined([_FOLDER / "page.html"]).replace("@STYLE@", _joined(_STYLES))
    html = html.replace("@SCRIPT@", script)
    return html.replace("@DATA@", data)  # Last, because the text may hold these markers.


def _joined(files: Sequence[Path]) -> str:
    return "\n".join(file.read_text(encoding="utf-8") for file in files)
