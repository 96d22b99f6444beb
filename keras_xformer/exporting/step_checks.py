"""How a step file is compared with its model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_xformer.backend import FIXED_SHAPES, Tensor
from keras_xformer.exporting.program import compare
from keras_xformer.exporting.task_checks import check_shortlist, search_answers, verify_search
from keras_xformer.lazy_numpy import Floats, Ids
from keras_xformer.models.search_task import SearchTask
from keras_xformer.runtime.step_file import SHORTLIST, STEP_FILE

_LENGTH, _SAMPLE_TEXTS = 12, 6
_PAST_WINDOW = 6  # The tokens that are compared once the first have left a sliding window.
_MAX_WINDOW = 1024  # To fill a wider one, a large model would run for many minutes.
_MAX_BLOCKS_TO_SEARCH = 12  # In Keras, a search takes about a second for every five blocks.


class StepReference:
    """What the model gives. It runs now, so that it need not be in memory for `verify`.

    Attributes:
        samples: Last hidden vectors of texts that `verify` does not use, `(tokens, width)`.
    """

    def __init__(self, model: SearchTask) -> None:
        network, ids = model.network, _random_ids(model, 2 + _SAMPLE_TEXTS, _LENGTH)
        hidden = _last_hidden(network, ids)
        self._ids, self._logits = ids[:2], _logits(network, hidden[:2])
        self.samples: Floats = ops.convert_to_numpy(hidden[2:]).reshape(-1, hidden.shape[-1])

        self._texts = [(self._ids[:1], self._logits[:1])]  # Each with its last logits.
        windows = [block.self_attention.sliding_window for block in network.decoder.blocks]
        window = max((x for x in windows if x and x <= _MAX_WINDOW), default=0)
        if 0 < window < model.max_length:
            ids = _random_ids(model, 1, window + _PAST_WINDOW)
            self._texts.append((ids, _logits(network, _last_hidden(network, ids)[:, window - 1 :])))

        # JAX would compile each operator of a search apart.
        searches = not FIXED_SHAPES and len(windows) <= _MAX_BLOCKS_TO_SEARCH
        self._answers = search_answers(model) if searches else []

    def verify(self, exported: Any) -> None:
        """Raise `ExportError` unless the opened file agrees, in each kind of call."""
        ids, logits = self._ids, self._logits
        _verify_padded_batch(exported, ids, logits)
        for text in self._texts:
            _verify_pieces(exported, *text)
        _verify_cache_in_place(exported, ids, logits)
        verify_search(exported, self._answers)
        if SHORTLIST in exported.engine.dtypes:
            found, _ = _forward(exported, ids, [ids.shape[1]] * len(ids), shortlist=1)
            check_shortlist(_best_log_probabilities(found), _best_log_probabilities(logits))


def _last_hidden(network: Any, ids: Ids) -> Tensor:
    """With `_logits`, this is the network's `call`. A long text's logits could fill the memory."""
    embedded = network.embedding(ops.convert_to_tensor(ids, "int32"))
    return network.decoder(network.entry.run(embedded, False), training=False)


def _logits(network: Any, hidden: Tensor) -> Floats:
    logits: Floats = ops.convert_to_numpy(network.embedding(hidden, reverse=True))
    return logits


def _random_ids(model: SearchTask, rows: int, length: int) -> Ids:
    """With no padding, which a preset's network hides, and no token that closes a text."""
    unread = [model.tokenizer.filler_id, *model.tokenizer.frame.closing]
    words = np.setdiff1d(np.arange(len(model.tokenizer)), unread)
    return np.random.default_rng(length).choice(words, (rows, min(length, model.max_length)))


def _verify_padded_batch(exported: Any, ids: Ids, logits: Floats) -> None:
    """Two prompts of different lengths, and then a step on both."""
    if (longest := ids.shape[1] - 1) < 1:
        return
    rows, lengths = np.arange(2), np.array([longest, (longest + 1) // 2])
    is_real = np.arange(longest) < lengths[:, None]
    found, past = _forward(exported, np.where(is_real, ids[:, :-1], 0), lengths)
    compare("logits", found[is_real], logits[:, :-1][is_real])
    found, _ = _forward(exported, ids[rows, lengths, None], lengths + 1, past)
    compare("logits", found[:, 0], logits[rows, lengths])


def _verify_pieces(exported: Any, ids: Ids, last_logits: Floats) -> None:
    """One text as a prefill, several tokens on that past, and a step."""
    length, compared = ids.shape[1], last_logits.shape[1]
    ends = sorted({length - compared // 2, length - 1, length} - {0})
    kept, past, found = ends[0] - (length - compared), None, []
    for begin, end in zip([0, *ends], ends, strict=False):
        logits, past = _forward(exported, ids[:, begin:end], [end], past, num_logits_to_keep=kept)
        found.append(logits)
        kept = 0
    compare("logits", np.concatenate(found, axis=1), last_logits)


def _verify_cache_in_place(exported: Any, ids: Ids, logits: Floats) -> None:
    """As our own host runs it, with one buffer for the past and the present."""
    decoder, half = exported.host_decoder(), ids.shape[1] // 2
    cache = decoder.new_cache(len(ids))
    for piece in (slice(0, half), slice(half, None)):
        if rows := [row for row in ids[:, piece].tolist() if row]:
            compare("logits", decoder.forward(rows, cache)[:, 0], logits[:, piece][:, -1])


def _forward(
    exported: Any, ids: Ids, lengths: Sequence[int] | Ids, past: Any = None, **options: int
) -> tuple[Floats, dict[str, Floats]]:
    """The logits, and the inputs that give the next call its past. `lengths` count that past."""
    if past is None:
        sizes = exported.manifest[STEP_FILE]
        empty = np.zeros((len(ids), sizes["key_heads"], 0, sizes["head_dim"]), np.float32)
        past = {name: empty for name in exported.engine.dtypes if name.startswith("past_")}
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    given = {"input_ids": ids, "attention_mask": mask, **options}
    outputs = exported.engine.run({k: np.asarray(x, np.int64) for k, x in given.items()} | past)
    logits = outputs.pop("logits")
    return logits, {name.replace("present", "past_key_values"): x for name, x in outputs.items()}


def _best_log_probabilities(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    best: Floats = -np.log(np.exp(shifted).sum(axis=-1))
    return best
