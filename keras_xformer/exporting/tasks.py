"""A task's export: from ids to what its `infer` returns, with any search options as inputs."""

from typing import Any

import numpy as np
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor
from keras_xformer.data.batching import pad
from keras_xformer.exporting.program import ExportError, Input, Program, compare
from keras_xformer.models.task import Task
from keras_xformer.models.writer import Writer
from keras_xformer.runtime.manifest import TOKENIZER
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.text.subwords import END_ID, UNKNOWN_ID

# Text lengths and options to verify a search with. Between them they use every option.
_TRIALS = (
    ((7, 2, 1, 4), SearchOptions(max_new_tokens=4, min_new_tokens=3, no_repeat_ngram_size=2)),
    ((3, 9), SearchOptions(3, 2, 3, 0, 0.6, 5.0, repetition_penalty=1.3)),
    ((5,), SearchOptions(1, 2, 3, do_sample=1, temperature=2.0, top_k=9, top_p=0.9, seed=7)),
)


def describe_task(model: Task) -> Program:
    """The program, from `input_ids` and `attention_mask`."""
    defaults = model.default_options()._asdict() if isinstance(model, Writer) else {}

    def infer(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        ids = inputs["input_ids"] * ops.cast(ops.not_equal(inputs["attention_mask"], 0), "int64")
        # A lookup fails on an id past the end, but would count a negative one from the end.
        size = len(model.tokenizer)
        ids = ops.cast(ops.where(ops.logical_or(ids < 0, ids > size), size, ids), "int32")
        if not defaults:
            return model.infer(ids, None)
        chosen = {
            name: ops.cast(inputs[name], "int32" if isinstance(default, int) else "float32")
            for name, default in defaults.items()
        }
        outputs = model.infer(ids, SearchOptions(**chosen))
        return outputs | {"sequences": ops.cast(outputs["sequences"], "int64")}

    def verify(exported: Any) -> None:
        (_verify_search if defaults else _verify_outputs)(model, exported)
        if exported.manifest.get("takes_text"):
            from keras_xformer.exporting.text_signatures import verify_text

            verify_text(exported)

    return Program(
        model,
        infer,
        inputs=[
            Input("input_ids", "int64", ("batch", "length")),
            Input("attention_mask", "int64", ("batch", "length")),
            *(
                Input(name, "int64" if isinstance(value, int) else "float32", default=value)
                for name, value in defaults.items()
            ),
        ],
        outputs=model.output_axes,
        manifest={"task": model.task, **model.stored_settings()},
        files={TOKENIZER: model.tokenizer.to_json()},
        verify=verify,
    )


def _run_both(
    model: Task, exported: Any, lengths: tuple[int, ...], options: Any
) -> tuple[Any, Any]:
    """The export's outputs and the model's, which runs eagerly so as to share no trace with it."""
    random = np.random.default_rng(lengths)
    sizes = [min(length, model.max_input_length) - 1 for length in lengths]
    ids = pad([[*random.integers(UNKNOWN_ID, len(model.tokenizer), n), END_ID] for n in sizes])
    expected = model.infer(ops.convert_to_tensor(ids), options)
    return exported._run(ids, options), {k: ops.convert_to_numpy(v) for k, v in expected.items()}


def _verify_outputs(model: Task, exported: Any) -> None:
    for lengths in ((7, 2, 1), (3, 150)):
        outputs, expected = _run_both(model, exported, lengths, None)
        for name in expected:
            compare(name, outputs[name], expected[name])


def _verify_search(model: Task, exported: Any) -> None:
    diverged = 0
    for lengths, options in _TRIALS:
        outputs, expected = _run_both(model, exported, lengths, options)
        if not expected["scores"][0] > IMPOSSIBLE / 2:
            raise ExportError("The model's outputs are not finite. Did its training diverge?")
        pairs = zip(outputs["sequences"], expected["sequences"], strict=True)
        same = np.array([np.array_equal(np.trim_zeros(a), np.trim_zeros(b)) for a, b in pairs])
        diverged += int((~same).reshape(len(lengths), -1).any(axis=1).sum())
        if diverged > 1:  # Rounding may break a tie the other way, but hardly twice.
            raise ExportError(
                f"The export disagrees with the model: it gives {outputs['sequences'].tolist()}, "
                f"not {expected['sequences'].tolist()}."
            )
        compare("scores", outputs["scores"][same], expected["scores"][same])
