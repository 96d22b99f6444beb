"""The attention of a model that reads sound: its tokens over the recording's time."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_xformer.attention.collecting import View, Weights
from keras_xformer.attention.own_model import numbered_views
from keras_xformer.attention.reading import token_names
from keras_xformer.inputs.audio import Recording
from keras_xformer.lazy_numpy import Floats

PADDING = "[padding]"
PADDING_MEANING = "The silence that fills up the model's window after the recording."

_FEWEST_STEPS = 16


def recording_views(
    model: Any, recording: Any, is_coarse: bool = False
) -> tuple[dict[str, View[Weights]], list[str]]:
    """The decoder's two views on the first window, and notes for the reader.

    If it `is_coarse`, frames share a column, so that there are about as many as there are tokens.
    """
    window, length = _first_window(model, Recording(recording))
    written = _written(model, window[None, :length])
    read = [model.tokenizer.start_id, *written[:-1]]
    inputs = [ops.convert_to_tensor(window[None]), ops.array([read])]
    found = numbered_views(model.network, inputs, kinds=("decoder", "cross"))
    if "cross" not in found:
        raise ValueError("The network has none of our attention layers from its text to the sound.")

    frames = len(found["cross"].keys)
    heard = math.ceil(frames * min(length / len(window), 1))
    step = math.ceil(heard / max(len(written), _FEWEST_STEPS)) if is_coarse else 1
    starts = list(range(0, heard, step))
    times = [f"{start * model.window_seconds / frames:.2f} s" for start in starts]
    if any(weights[..., heard:].any() for weights in found["cross"].layers):
        starts, times = [*starts, heard], [*times, PADDING]
    layers = [np.add.reduceat(weights, starts, axis=-1) for weights in found["cross"].layers]

    queries = token_names(model.tokenizer, written)
    views = {"cross": View(queries, times, layers)}
    if "decoder" in found:
        views["decoder"] = View(
            queries, token_names(model.tokenizer, read), found["decoder"].layers
        )
    is_cut = length > len(window)
    return views, [f"Only the first {model.window_seconds:g} seconds are shown."] * is_cut


def _first_window(model: Any, recording: Recording) -> tuple[Floats, int]:
    """Filled up with zeros, and the samples that were read for it. Those are more if it is cut."""
    window, length = np.zeros(model.processor.most_samples, np.float32), 0
    for block in recording.blocks(model.sample_rate):
        window[length : length + len(block)] = block[: len(window) - length]
        if (length := length + len(block)) > len(window):
            break
    if not window.any():
        raise recording.error(f"has no sound in its first {model.window_seconds:g} seconds.")
    return window, length


def _written(model: Any, samples: Floats) -> list[int]:
    """The ids of the model's own transcript, with its end token."""
    language = model.languages.get(model._language_code() or "", 0)
    options = model._options({"num_return_sequences": 1}).updated(target_language_id=language)
    row: list[int] = model._search(samples, options)["sequences"][0].tolist()
    ends = (place for place, token in enumerate(row, 1) if token in model.tokenizer.end_ids)
    return row[: next(ends, len(row))]
