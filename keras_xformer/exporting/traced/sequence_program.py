"""The export of a `SequenceGenerator`: from sources to sequences, with the options as inputs."""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.backend.inputs import known_inputs
from keras_xformer.exporting.program import ExportError, Input, Program, constant_seeds
from keras_xformer.exporting.task_checks import TRIALS, Answer, verify_search
from keras_xformer.exporting.traced.guards import guarded_sources
from keras_xformer.exporting.traced.signature import infer_signature
from keras_xformer.exporting.traced.task_program import chosen_options, option_inputs
from keras_xformer.generation.options import SearchOptions
from keras_xformer.models.sequence_generator import SequenceGenerator
from keras_xformer.models.storing import plain
from keras_xformer.runtime.manifest import SEARCH
from keras_xformer.tasks.searching import SearchMethods
from keras_xformer.tasks.sequences import SOURCES

_UNUSED_OPTIONS = ("shortlist", "speculate", "score_input", "target_language_id", "timestamps")


def describe_generator(model: SequenceGenerator, input_signature: Any, for_onnx: bool) -> Program:
    """The program. The sources are described by `input_signature`, or are inferred."""
    spec, samples = _sources(model, input_signature)
    known = model._discover(samples[0][0])
    known.probe.refuse_faults(ExportError)
    is_fixed = known.fixed_length or not known.traces_any_length
    if is_fixed and str in map(type, spec.shape[1:]) and (seen := known_inputs(model.network)):
        first_seen = keras.InputSpec(spec.dtype, (None, *seen.structure[0].shape[1:]))
        spec, samples = _sources(model, first_seen)
    defaults = model.default_options()._asdict()
    defaults = {name: x for name, x in defaults.items() if name not in _UNUSED_OPTIONS}

    def search(sources: Tensor, options: SearchOptions) -> dict[str, Tensor]:
        narrow = ops.cast(sources, "int32") if spec.dtype == "int64" else sources
        outputs = model.infer(narrow, options, known)
        return outputs | {"sequences": ops.cast(outputs["sequences"], "int64")}

    def function(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = guarded_sources(inputs, known.takes_ids, known.max_length, known.vocabulary_size)
        with constant_seeds(model):
            return search(inputs[SOURCES], SearchOptions(**chosen_options(inputs, defaults)))

    answers = []
    for sources, (_, options) in zip([*samples, *samples], TRIALS, strict=False):
        outputs = search(ops.convert_to_tensor(sources), options)
        answers.append(Answer(sources, options, {k: np.asarray(x) for k, x in outputs.items()}))

    settings = {name: plain(getattr(model, name)) for name in model.settings}
    settings |= {"max_length": known.max_length, "vocabulary_size": known.vocabulary_size}
    manifest = {
        "task": None,
        SEARCH: settings | {"takes_ids": known.takes_ids},
        "input_shapes": {SOURCES: spec.shape},
        **({} if for_onnx else {"options": defaults}),
    }
    inputs, axes = [spec, *option_inputs(defaults)], SearchMethods.output_axes
    verify = functools.partial(verify_search, answers=answers)
    return Program(model, function, inputs, axes, manifest, {}, verify, {SOURCES: samples[0]})


def _sources(model: SequenceGenerator, input_signature: Any) -> tuple[Input, list[Any]]:
    """Their description, and some batches of them."""
    known = known_inputs(model.network)
    if input_signature is not None:
        length = known.structure[1].shape[1] if known else None
        targets = keras.InputSpec("int32", (None, length))
        input_signature = [keras.tree.flatten(input_signature)[0], targets]
    elif known is None:
        raise ExportError(
            "The shape of the sources is unknown. Call `generate` first, or describe them in "
            "`input_signature`."
        )
    _, (spec, *_), samples = infer_signature(model.network, input_signature)
    shape = tuple(x.removeprefix(f"{spec.name}_") if isinstance(x, str) else x for x in spec.shape)
    dtype = "int64" if spec.dtype == "int32" else spec.dtype
    return Input(SOURCES, dtype, shape), [sample[spec.name] for sample in samples]
