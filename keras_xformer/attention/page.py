"""Attention as one HTML page that needs no other file and no network."""

import bisect
import itertools
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from keras_xformer.attention.collecting import View, collect, shapes
from keras_xformer.attention.packing import Plan
from keras_xformer.attention.reading import read
from keras_xformer.models.task import Task

MAX_PAGE_TOKENS = 32_768  # In all of its windows together.
MAX_QUOTED_CHARACTERS = 100_000


def write_page(model: Task, text: str, path: Path) -> list[str]:
    """Write the page, and return its notes on what is reduced or left out."""
    reading = read(model, text)
    totals = list(itertools.accumulate(len(window.written) for window in reading.windows))
    reading = reading.first(bisect.bisect_right(totals, MAX_PAGE_TOKENS))
    plan = Plan.fitting(shapes(reading))
    notes = [*reading.notes, *plan.notes()]
    if len(text) > MAX_QUOTED_CHARACTERS:
        notes.append(f"The page quotes only the text's first {MAX_QUOTED_CHARACTERS:,} characters.")
    html = page_html(text[:MAX_QUOTED_CHARACTERS], collect(reading, plan.pack), notes)
    path.write_text(html, encoding="utf-8")
    return notes


def page_html(text: str, windows: Sequence[Mapping[str, View[Any]]], notes: Sequence[str]) -> str:
    """The page for each window's views, whose layers `Plan.pack` has made."""
    views = [{kind: view._asdict() for kind, view in window.items()} for window in windows]
    # With no "<" left in it, the data cannot end its script element.
    data = json.dumps({"text": text, "notes": notes, "windows": views}).replace("<", "\\u003c")
    html = _file("page.html").replace("@STYLE@", _file("page.css"))
    html = html.replace("@SCRIPT@", _file("page.js"))
    return html.replace("@DATA@", data)  # Last, because the text may hold these markers.


def _file(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
