"""How a task's export is compared with its model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_xformer.backend import IMPOSSIBLE
from keras_xformer.exporting.program import ExportError, compare
from keras_xformer.generation.options import SearchOptions
from keras_xformer.lazy_numpy import Array, Floats
from keras_xformer.models.task import Task
from keras_xformer.tasks.methods import Arrays

# The sizes of inputs, and the options to verify a search with. Between them they use every option.
TRIALS = (
    ((5, 3, 1, 4), SearchOptions(max_new_tokens=4, min_new_tokens=3, no_repeat_ngram_size=2)),
    ((8, 9), SearchOptions(3, 2, 3, 0, 0.6, 5.0, repetition_penalty=1.3)),
    (
        (5,),
        SearchOptions(1, 2, 3, do_sample=1, temperature=2.0, top_k=9, top_p=0.9, min_p=0.1, seed=7),
    ),
)

_TIMESTAMPS_TRIAL = ((6,), SearchOptions(num_beams=2, max_new_tokens=5, timestamps=1))

_SHORTLIST_TOLERANCE = 0.05


class Answer(NamedTuple):
    """What the model gives for some inputs."""

    batch: Array
    options: SearchOptions | None
    outputs: Arrays


def verifier(model: Task, defaults: Mapping[str, Any]) -> Callable[[Any], None]:
    """A check of the opened export. The model runs now, so that it need not be in memory then.

    `defaults` are the export's search options, if it has a search.
    """
    has_search = bool(defaults)
    try:
        if has_search:
            answers = search_answers(model)
        else:
            answers = [_answer(model, lengths, None) for lengths in ((7, 2, 1), (3, 150))]
    except Exception as error:  # A caller's own network may raise any type.
        raise ExportError(
            f"The model does not run on the export's trial inputs: {error}"
        ) from error

    def verify(exported: Any) -> None:
        (verify_search if has_search else _verify_outputs)(exported, answers)
        if "empty_cache" in exported.manifest:
            _verify_cache(exported)
        if defaults.get("shortlist"):
            _verify_shortlist(exported)
        if exported.manifest.get("takes_text"):
            from keras_xformer.exporting.traced.saved_model import verify_text  # Needs TensorFlow.

            verify_text(exported)

    return verify


def search_answers(model: Task) -> list[Answer]:
    """What `verify_search` compares an export with."""
    trials = [*TRIALS, _TIMESTAMPS_TRIAL] if "timestamps" in model._export_options() else TRIALS
    return [_answer(model, lengths, options._replace(shortlist=0)) for lengths, options in trials]


def _answer(model: Task, lengths: tuple[int, ...], options: SearchOptions | None) -> Answer:
    """The model runs eagerly, so as to share no trace with the export."""
    batch = model.processor.samples(lengths)
    outputs = model.infer(ops.convert_to_tensor(batch), options)
    return Answer(batch, options, {name: ops.convert_to_numpy(x) for name, x in outputs.items()})


def _verify_outputs(exported: Any, answers: Sequence[Answer]) -> None:
    for batch, _, expected in answers:
        outputs = exported._run(batch)
        for name in expected:
            compare(name, outputs[name], expected[name])


def verify_search(exported: Any, answers: Sequence[Answer]) -> None:
    diverged = 0
    for batch, options, expected in answers:
        outputs = exported._run(batch, options)
        if not expected["scores"][0] > IMPOSSIBLE / 2:
            raise ExportError("The model's outputs are not finite. Did its training diverge?")
        pairs = zip(outputs["sequences"].tolist(), expected["sequences"].tolist(), strict=True)
        same = np.array([exported._content(a) == exported._content(b) for a, b in pairs])
        diverged += int((~same).reshape(len(batch), -1).any(axis=1).sum())
        if diverged > 1:  # Rounding may break a tie the other way, but hardly twice.
            raise ExportError(
                f"The export disagrees with the model: it gives {outputs['sequences'].tolist()}, "
                f"not {expected['sequences'].tolist()}."
            )
        compare("scores", outputs["scores"][same], expected["scores"][same])


def _verify_cache(exported: Any) -> None:
    """A text must score the same whether or not its beginning comes from a cache."""
    ids, scoring = exported.processor.samples((7,)), SearchOptions(max_new_tokens=1, score_input=5)
    cache = exported._run(ids[:, :3], SearchOptions(max_new_tokens=1))["next_cache"]
    with_cache, without = (exported._run(ids, scoring, x)["scores"] for x in (cache, None))
    compare("next_cache", with_cache, without)


def _verify_shortlist(exported: Any) -> None:
    """It must find the best token, and nearly the same probability for it."""
    batch = exported.processor.samples(tuple(range(2, 10)))
    short, whole = (
        exported._run(batch, SearchOptions(max_new_tokens=1, shortlist=x))["scores"] for x in (1, 0)
    )
    check_shortlist(short, whole)


def check_shortlist(short: Floats, whole: Floats) -> None:
    """Compare the best tokens' log-probabilities with the shortlist and without it."""
    if not (error := np.abs(short - whole).max()) < _SHORTLIST_TOLERANCE:
        raise ExportError(
            f"With the shortlist, a log-probability is off by {error:.2g}. Turn it off, with "
            "--no-shortlist or `set_search_options(shortlist=False)`."
        )
