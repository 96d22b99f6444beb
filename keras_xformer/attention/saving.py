"""Writing a model's attention to a page or a picture."""

import bisect
import itertools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_xformer._extras import import_extra
from keras_xformer._progress import shows_progress
from keras_xformer.attention import overlay, picture
from keras_xformer.attention.collecting import Shape, View, Weights, collect, shapes
from keras_xformer.attention.frames import PADDING, PADDING_MEANING, recording_views
from keras_xformer.attention.maps import check_keras_model, input_kind
from keras_xformer.attention.own_model import own_views
from keras_xformer.attention.packing import Plan
from keras_xformer.attention.page import page_html, patches_html
from keras_xformer.attention.patches import image_views
from keras_xformer.attention.reading import MAX_TOKENS, Reading, check_count, read, windows_note
from keras_xformer.attention.specials import special_meanings
from keras_xformer.data.descriptors import is_stream
from keras_xformer.data.output import check_apart, staged
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.models.task import Task

MAX_PAGE_TOKENS = 32_768  # In all of its windows together.
MAX_QUOTED_CHARACTERS = 100_000

_NO_PATCHES = "The network's tokens are no grid of patches, so they are shown by their numbers."

_log = logging.getLogger(__name__)

Views = dict[str, View[Any]]


@shows_progress("Drawing attention")
def save_attention(
    model: keras.Model,
    text: Any,
    path: str | os.PathLike[str],
    *,
    tokenizer: Tokenizer | None = None,
    name: str | None = None,
) -> None:
    """Write a model's attention on one input, as `keras-xformer attention` does.

    An earlier file is replaced whole or not at all. What had to be reduced or left out is said in
    the file, and logged.

    Args:
        model: A task, or your own model of our layers.
        text: As for `attention_maps`.
        path: A name that ends in `.html` for the page, or in `.png` for the picture.
        tokenizer: For your own model: encodes a text, and names the tokens.
        name: What the file calls the model, beside its class and the checkpoint it came from.
    """
    check_keras_model(model)
    suffix = Path(path).suffix.lower()
    if suffix not in (".html", ".png") and not is_stream(Path(path)):
        raise ValueError(f"The path must end in .html or .png, but is {path}.")
    if input_kind(model) in ("image", "audio") and isinstance(text, str | os.PathLike):
        check_apart([Path(path)], [Path(text)])
    if suffix == ".png":
        import_extra("matplotlib", "Unlike an .html page, a .png picture")
    write = _write_picture if suffix == ".png" else _write_page
    with staged(path) as temporary:
        notes = write(model, text, tokenizer, _title(model, name), temporary)
    for note in notes:
        _log.warning(note)


def _write_page(
    model: keras.Model, given: Any, tokenizer: Tokenizer | None, title: str, path: Path
) -> list[str]:
    kind, has_masks, meanings = input_kind(model), False, {}
    quoted = given if isinstance(given, str) else ""
    if kind == "text":
        reading = _within_page(read(model, given))
        plan = Plan.fitting(shapes(reading))
        windows, notes = collect(reading, plan.pack), [*reading.notes, *plan.notes()]
        tokenizer, has_masks = reading.tokenizer, reading.has_masks
    elif kind == "image":
        (views, shown), quoted = image_views(model, given), _file_name(given)
        if shown:
            data, notes = overlay.page_data(shown)
            notes += _notes_on_patches(views)
            path.write_text(patches_html(quoted, data, notes, title), encoding="utf-8")
            return notes
        windows, notes = _packed(views, [_NO_PATCHES])
    elif kind == "audio":
        windows, notes = _packed(*recording_views(model, given, is_coarse=True))
        tokenizer, quoted, meanings = model.tokenizer, _file_name(given), {PADDING: PADDING_MEANING}
    else:
        windows, notes = _packed(own_views(model, given, tokenizer), [])
    if len(quoted) > MAX_QUOTED_CHARACTERS:
        notes.append(f"The page quotes only the text's first {MAX_QUOTED_CHARACTERS:,} characters.")
    specials = special_meanings(tokenizer, "cross" in windows[0], has_masks) | meanings
    html = page_html(quoted[:MAX_QUOTED_CHARACTERS], windows, notes, title, specials, bool(kind))
    path.write_text(html, encoding="utf-8")
    return notes


def _write_picture(
    model: keras.Model, given: Any, tokenizer: Tokenizer | None, title: str, path: Path
) -> list[str]:
    kind = input_kind(model)
    if kind == "text":
        reading = read(model, given).first(1)
        (views,), notes = collect(reading, picture.heat_map), reading.notes
    elif kind == "image":
        views, shown = image_views(model, given)
        if shown:
            overlay.draw(shown, path, title)
            return _notes_on_patches(views)
        views, notes = _heat_maps(views, [_NO_PATCHES])
    elif kind == "audio":
        views, notes = _heat_maps(*recording_views(model, given, is_coarse=True))
    else:
        views, notes = _heat_maps(own_views(model, given, tokenizer), [])
    notes = [*notes, *picture.notes_on(views)]
    picture.draw(views, notes, path, title)
    return notes


def _packed(views: Views, notes: list[str]) -> tuple[list[Views], list[str]]:
    """Whole weights as the page's windows, with any further notes."""
    windows = _by_window(views)
    layers = (x for views in windows for view in views.values() for x in view.layers)
    plan = Plan.fitting([Shape(*weights.shape) for weights in layers])
    return [_kept(views, plan.pack) for views in windows], [*notes, *plan.notes()]


def _heat_maps(views: Views, notes: list[str]) -> tuple[Views, list[str]]:
    """The same for the picture."""
    first, *others = _by_window(views)
    more = [windows_note(1, 1 + len(others))] if others else []
    return _kept(first, picture.heat_map), [*notes, *more]


def _notes_on_patches(views: Views) -> list[str]:
    note = "The network attends at several sizes, of which one is shown. `attention_maps` has all."
    return [note] if len(views) > 1 else []


def _file_name(given: Any) -> str:
    return Path(given).name if isinstance(given, str | os.PathLike) else ""


def _within_page(reading: Reading) -> Reading:
    totals = list(itertools.accumulate(len(window.written) for window in reading.windows))
    return reading.first(bisect.bisect_right(totals, MAX_PAGE_TOKENS))


def _by_window(whole: Views) -> list[Views]:
    """A layer that folds windows or frames into the batch has a part in each window."""
    windows: list[Views] = []
    for kind, (queries, keys, layers) in whole.items():
        check_count(max(len(queries), len(keys)), MAX_TOKENS)
        for layer in layers:
            parts = layer.reshape(-1, *layer.shape[-3:])  # (windows, heads, queries, keys)
            windows += [{} for _ in range(len(parts) - len(windows))]
            for views, weights in zip(windows, parts, strict=False):
                views.setdefault(kind, View(queries, keys, [])).layers.append(weights)
    return windows


def _kept(views: Views, keep: Callable[[Weights], Any]) -> Views:
    return {kind: view._replace(layers=[*map(keep, view.layers)]) for kind, view in views.items()}


def _title(model: keras.Model, name: str | None) -> str:
    """Such as "en-de.keras (Translator from google-t5/t5-small)"."""
    kind = type(model).__name__
    origin = model.checkpoint_origin.get("name") if isinstance(model, Task) else None
    name, origin = (_without_folders(x) if x else None for x in (name, origin))
    if name and origin and name != origin:
        return f"{name} ({kind} from {origin})"
    return f"{name or origin or model.name} ({kind})"


def _without_folders(name: str) -> str:
    """A page is made to be passed on, so it does not say where a file lies. A Hub name stays."""
    path = Path(name)
    is_file = path.is_absolute() or os.access(path, os.F_OK)  # `exists` raises for a long name.
    return path.absolute().name if is_file else name
