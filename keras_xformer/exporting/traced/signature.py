"""Finding out which inputs of a user's model are ids or strings, and which axes may vary.

A size that the user declared stays. Of a model without an `Input`, Keras remembers only the shapes
of the first call, so its own signature has float inputs of one length.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.backend.inputs import KnownInputs, known_inputs
from keras_xformer.backend.private import layers_of
from keras_xformer.exporting.program import ExportError, Input, constant_seeds
from keras_xformer.exporting.traced import graph_facts
from keras_xformer.exporting.traced.samples import Sample, sample_inputs
from keras_xformer.exporting.traced.saved_model import tensor_spec
from keras_xformer.networks.shapes import Network

_AUTOMATIC_NAME = re.compile(r"(keras_tensor|input_layer)(_\d+)?")

# Those of two samples. Shorter ones are for models with few positions.
_LENGTHS = [(23, 10), (8, 3), (3, 2)]
_BATCHES = (3, 1)


class Signature(NamedTuple):
    """How a model's inputs are nested, their descriptions, and samples on which it runs."""

    structure: Any
    inputs: list[Input]
    samples: list[Sample]


def nested(structure: Any, values: Sequence[Tensor]) -> Any:
    """Flattened inputs as the tensors that the model takes."""
    return keras.tree.pack_sequence_as(structure, [*map(tf.convert_to_tensor, values)])


def infer_signature(model: keras.Model, input_signature: Any) -> Signature:
    """The most general signature with which the model runs and can be traced."""
    is_given = input_signature is not None and not isinstance(input_signature, KnownInputs)
    structure, declared = _known(model, input_signature)
    specs = keras.tree.flatten(structure)
    shapes = [tuple(x.shape) if is_given else (None, *x.shape[1:]) for x in specs]
    dtypes = [keras.backend.standardize_dtype(spec.dtype) for spec in specs]
    try:
        dtypes, graph = _probe(model, structure, shapes, dtypes, keep_dtypes=is_given)
    except Exception as error:  # The user's own code may raise anything.
        raise _cannot_run(dtypes, shapes, error) from error
    names = _names(structure, dtypes)
    lookups = {
        name: graph_facts.lookup_of(model, graph, tensor)
        for name, tensor in zip(names, graph.inputs, strict=False)
    }
    masks = {name for name, x in zip(names, graph.inputs, strict=False) if graph_facts.is_mask(x)}

    failure: Exception = ValueError()
    for loose in [set[int]()] if declared else _choices_of_lengths(model, graph, shapes, dtypes):
        for inputs in _descriptions(names, dtypes, shapes, loose):
            for lengths in _lengths(graph, inputs, [shapes[i][1] for i in loose]):
                samples = [
                    sample_inputs(model, inputs, lookups, masks, *sizes)
                    for sizes in zip(_BATCHES, lengths, strict=True)
                ]
                try:
                    samples = [_in_domain(model, structure, sample) for sample in samples]
                    if loose:
                        _trace(model, structure, [*map(tensor_spec, inputs)])
                    return Signature(structure, list(inputs), samples)
                except Exception as error:
                    failure = error
    if isinstance(failure, ExportError):
        raise failure
    raise _cannot_run(dtypes, shapes, failure) from failure


def _cannot_run(dtypes: list[str], shapes: list[Any], error: Exception) -> ExportError:
    # Keras puts the cause in bold, between a header and the layer's arguments.
    cause = re.findall(r"\x1b\[1m(.*?)(?:\x1b|\n)", str(error)) or [str(error)]
    return ExportError(
        f"The model does not run on sample inputs of {[*zip(dtypes, shapes, strict=True)]}: "
        f"{cause[-1][:300].rstrip('.')}. Describe its inputs in `input_signature`."
    )


def _known(model: keras.Model, input_signature: Any) -> KnownInputs:
    if isinstance(input_signature, KnownInputs):
        return input_signature
    if input_signature is not None:
        # Keras lists the arguments of `call`.
        is_listed = isinstance(input_signature, list | tuple) and len(input_signature) == 1
        return KnownInputs(input_signature[0] if is_listed else input_signature, True)
    if isinstance(model, Network) and model.id_inputs:
        specs = [keras.InputSpec("int64", (None, None), name=name) for name in model.id_inputs]
        return KnownInputs(specs if len(specs) > 1 else specs[0], True)
    if (known := known_inputs(model)) is None:
        raise ExportError(
            "The model's inputs are unknown. Pass `input_signature`, or build the model by calling "
            "it on one argument, which may be a list or a dictionary."
        )
    return known


def _trace(model: keras.Model, structure: Any, specs: list[Any]) -> Any:
    traced = tf.function(lambda *xs: model(nested(structure, xs), training=False), autograph=False)
    with constant_seeds(model):
        return traced.get_concrete_function(*specs).graph


def _probe(
    model: keras.Model, structure: Any, shapes: list[Any], dtypes: list[str], keep_dtypes: bool
) -> tuple[list[str], Any]:
    """The dtypes, with each float input as what the model casts it to, and a graph for them."""

    def trace(dtypes: list[str]) -> Any:
        return _trace(model, structure, [*map(tf.TensorSpec, shapes, dtypes)])

    def replaced(found: Sequence[str | None]) -> list[str]:
        pairs = zip(dtypes, found, strict=False)
        return [(new or "float32") if "float" in old else old for old, new in pairs]

    if keep_dtypes:
        return dtypes, trace(dtypes)
    try:
        graph = trace(dtypes)
    except (ValueError, TypeError):  # It takes no floats where it needs ids or strings.
        if any(layer.compute_dtype == "string" for layer in layers_of(model)):
            guess = replaced(["string" if len(shape) <= 2 else None for shape in shapes])
        else:
            guess = replaced(["int64" if len(shape) == 2 else None for shape in shapes])
        return guess, trace(guess)
    found = replaced([*map(graph_facts.cast_dtype, graph.inputs[: len(dtypes)])])
    return found, trace(found) if "string" in found and found != dtypes else graph


def _names(structure: Any, dtypes: list[str]) -> list[str]:
    alone = {"int32": "input_ids", "int64": "input_ids", "string": "text"}
    names = []
    for i, (path, spec) in enumerate(keras.tree.flatten_with_path(structure)):
        if path and isinstance(path[-1], str):
            names.append(path[-1])
        elif spec.name and not _AUTOMATIC_NAME.fullmatch(spec.name):
            names.append(spec.name)
        else:
            names.append(alone.get(dtypes[0], "input_0") if len(dtypes) == 1 else f"input_{i}")
    return [re.sub(r"\W|^(?=\d)", "_", name) for name in names]  # SavedModels need identifiers.


def _choices_of_lengths(
    model: keras.Model, graph: Any, shapes: list[Any], dtypes: list[str]
) -> list[set[int]]:
    """Which inputs' second axis may be a length, from the most general choice to none.

    It is one in ids, in sequences of vectors and in sound, but not in images. It may be one in a
    float mask, which is as long as the ids.
    """
    ranks = {i: len(shape) for i, shape in enumerate(shapes) if len(shape) in (2, 3)}
    ids = {i for i, rank in ranks.items() if rank == 2 and "float" not in dtypes[i]}
    ids -= {i for i in ids if dtypes[i] == "string" and shapes[i][1] == 1}  # One text for each row.
    vectors = {i for i, rank in ranks.items() if rank == 3}
    sure = ids | {i for i in vectors if not graph_facts.is_grey_image(graph, shapes[i])}
    if graph_facts.has_spectrogram(model, graph):
        window = graph_facts.widest_window(graph)
        sure |= {i for i in ranks.keys() - vectors if (shapes[i][1] or 0) > window}
    lengths = {shapes[i][1] for i in sure}
    likely = sure | {i for i in ranks.keys() - vectors if shapes[i][1] in lengths}
    choices = [likely, sure, ids, *({i} for i in sorted(sure)), set()]
    return [choice for i, choice in enumerate(choices) if choice not in choices[:i]]


def _descriptions(
    names: list[str], dtypes: list[str], shapes: list[Any], loose: set[int]
) -> Iterator[tuple[Input, ...]]:
    """The inputs with dynamic axes of their own, and then with axes that they share."""

    def described(i: int, shared: bool, square: bool = False) -> Input:
        shape: list[int | str] = []
        for axis, size in enumerate(shapes[i]):
            if size is not None and not (axis == 1 and i in loose):
                shape.append(size)
            elif axis == 0:
                shape.append("batch")
            else:
                label = "length" if axis == 1 or square else f"axis_{axis}"
                shape.append(label if shared or len(names) == 1 else f"{names[i]}_{label}")
        return Input(names[i], dtypes[i], tuple(shape))

    dynamic = [i for i, shape in enumerate(shapes) if i in loose or None in shape[1:]]
    for shared in (False, True) if len(dynamic) > 1 else (False,):
        yield tuple(described(i, shared) for i in range(len(names)))
    if any(None in shape[2:] for shape in shapes):  # Such as a mask over pairs of tokens.
        yield tuple(described(i, shared=True, square=True) for i in range(len(names)))


def _lengths(graph: Any, inputs: Sequence[Input], seen: list[int | None]) -> list[tuple[int, int]]:
    """Pairs of lengths to try. `seen` are those of the first call, on the axes that are in doubt.

    The two lengths are far apart, since a strided convolution gives near ones the same shape.
    """
    if not any(x.dtype == "string" or str in map(type, x.shape[1:]) for x in inputs):
        return _LENGTHS[:1]
    window = graph_facts.widest_window(graph)
    wide = [(n * window, n * window // 2) for n in (16, 4)] if window > _LENGTHS[0][1] else []
    if not (known := [*filter(None, seen)]):
        return [*wide, *_LENGTHS, (96, 64), *([(512, 480)] if window > 1 else [])]
    # Any model may run on one patch, which broadcasts. So very short lengths are a last resort.
    count = 0 if wide else 1 + sum(min(known) < first for first, _ in _LENGTHS[:-1])
    halved = [(max(known), max(known) // 2)] if max(known) > 3 else []
    # With an odd length, a model that takes only multiples of some size keeps its own.
    return [*_LENGTHS[:count], *((first, second | 1) for first, second in wide + halved)]


def _in_domain(model: keras.Model, structure: Any, sample: Sample) -> Sample:
    """The sample or, for a model that takes a root or a logarithm of it, one between 0 and 1."""
    unit = {k: np.tanh(abs(x)) if x.dtype.kind == "f" else x for k, x in sample.items()}
    for arrays in (sample, unit):
        outputs = model(nested(structure, list(arrays.values())), training=False)
        values = [np.asarray(ops.convert_to_numpy(x)) for x in keras.tree.flatten(outputs)]
        if all(np.isfinite(x).all() for x in values if x.dtype.kind == "f"):
            return arrays
    raise ExportError("The model's outputs are not finite. Did its training diverge?")
