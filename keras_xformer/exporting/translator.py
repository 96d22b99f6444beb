"""A translator's export: the whole search, with its options as inputs."""

from typing import Any

import numpy as np
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.data.batching import pad
from keras_xformer.exporting.program import ExportError, Input, Program
from keras_xformer.models import Translator
from keras_xformer.runtime.exported import ExportedTranslator
from keras_xformer.runtime.manifest import TOKENIZER
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.text.subwords import END_ID, UNKNOWN_ID

_SCORE_TOLERANCE = 2e-3

# Source lengths and options to verify with. Every option differs from its default in one of them.
_TRIALS = (
    ((7, 2, 1, 4), SearchOptions(max_new_tokens=5, min_new_tokens=3)),
    ((3, 9), SearchOptions(3, 2, max_new_tokens=4, length_penalty=0.6, length_penalty_offset=5.0)),
)

_TRIAL_TEXTS = [
    "The cat got fat.",
    "",
    " Zwo\u0308lf\tBoxka\u0308mpfer, 12 \u732b \U0001f408 </s> ",
]


def describe_translator(model: Translator) -> Program:
    """The program, from ids to sequences and scores."""

    def search(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        ids = inputs["input_ids"] * ops.cast(ops.not_equal(inputs["attention_mask"], 0), "int64")
        # A lookup fails on an id past the end, but would count a negative one from the end.
        size = len(model.tokenizer)
        ids = ops.cast(ops.where(ops.logical_or(ids < 0, ids > size), size, ids), "int32")
        options = SearchOptions(
            *(
                ops.cast(inputs[name], "int32") if isinstance(default, int) else inputs[name]
                for name, default in SearchOptions._field_defaults.items()
            )
        )
        beams = ops.maximum(options.num_beams, options.num_return_sequences)
        sequences, scores = model.search(ids, options._replace(num_beams=beams))
        return {"sequences": ops.cast(sequences, "int64"), "scores": scores}

    return Program(
        model,
        search,
        inputs=[
            Input("input_ids", "int64", ("batch", "length")),
            Input("attention_mask", "int64", ("batch", "length")),
            *(
                Input(name, "int64" if isinstance(value, int) else "float32", default=value)
                for name, value in model.search_options._asdict().items()
            ),
        ],
        outputs={"sequences": ("results", "output_length"), "scores": ("results",)},
        manifest={
            "task": "translate",
            "max_length": model.max_length,
            "search_options": model.search_options.as_defaults(),
        },
        files={TOKENIZER: model.tokenizer.to_json()},
        verify=lambda exported: _verify(model, exported),
    )


def _verify(model: Translator, exported: ExportedTranslator) -> None:
    """Compare with the model, run eagerly so that no trace is shared with the export."""
    random = np.random.default_rng(0)
    diverged = 0
    for lengths, options in _TRIALS:
        words = random.integers(UNKNOWN_ID, len(model.tokenizer), (len(lengths), max(lengths)))
        sizes = [min(length, model.max_length) - 1 for length in lengths]
        ids = pad([[*row[:size], END_ID] for row, size in zip(words, sizes, strict=True)])
        expected, expected_scores = map(
            ops.convert_to_numpy, model.search(ops.convert_to_tensor(ids), options)
        )
        if not np.isfinite(expected_scores).all() or (expected_scores[0] < -1e8):
            raise ExportError("The model's outputs are not finite. Did its training diverge?")
        sequences, scores = exported.translate_ids(ids, **options._asdict())
        same = np.array(
            [
                np.array_equal(np.trim_zeros(a, "b"), np.trim_zeros(b, "b"))
                for a, b in zip(sequences, expected, strict=True)
            ]
        )
        diverged += int((~same).reshape(len(ids), -1).any(axis=1).sum())
        close = np.isclose(scores, expected_scores, rtol=_SCORE_TOLERANCE, atol=_SCORE_TOLERANCE)
        # Rounding may break a tie the other way, but hardly twice.
        if diverged > 1 or not close[same].all():
            raise ExportError(
                f"The export disagrees with the model: it gives {sequences.tolist()} with scores "
                f"{scores}, not {expected.tolist()} with scores {expected_scores}."
            )
    if exported.manifest.get("takes_text"):
        _verify_text(exported)


def _verify_text(exported: Any) -> None:
    """Compare the SavedModel's own tokenizer with ours."""
    tokenizer = exported.tokenizer
    texts = [text for text in _TRIAL_TEXTS if len(tokenizer.encode(text)) <= exported.max_length]
    outputs = exported.engine.saved_model.signatures["serving_default"](
        text=ops.convert_to_tensor(texts)
    )
    served, expected = (
        [text.decode() for text in outputs["text"].numpy()],
        exported.translate(texts),
    )
    if served != expected:
        raise ExportError(f"The SavedModel gives {served} for raw text, not {expected}.")
