"""A task's export: from a batch to what its `infer` returns, with any search options as inputs."""

import math
from collections.abc import Mapping
from typing import Any

from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.backend.pieces import in_pieces
from keras_xformer.exporting.direct.built_in import has_built_in_decoder, has_built_in_encoder
from keras_xformer.exporting.program import ExportError, Input, Program
from keras_xformer.exporting.task_checks import verifier
from keras_xformer.exporting.traced.guards import guarded
from keras_xformer.exporting.traced.splicing import (
    SplicedDecoder,
    SplicedEncoder,
    SplicedUnpaddedEncoder,
)
from keras_xformer.generation.options import SearchOptions
from keras_xformer.models.task import Task
from keras_xformer.networks.image_encoder import ImageEncoder
from keras_xformer.networks.shapes import AssembledEncoderDecoder
from keras_xformer.runtime.manifest import TOKENIZER


def describe_task(
    model: Task, for_onnx: bool = False, may_shortlist: bool = True, portable: bool = False
) -> Program:
    """The program, from the inputs that its processor names.

    A `portable` one is traced whole, and takes no cache: OpenVINO misreads an empty default.
    """
    model._probed().refuse_faults(ExportError)
    defaults, decoder, processor = model._export_options(), None, model.processor
    empty_cache = None if portable else model._first_cache()
    steps_itself = bool(defaults) and model._decoder() is model.network
    may_splice = for_onnx and not portable and (steps_itself or not defaults)
    is_translator = steps_itself and isinstance(model.network, AssembledEncoderDecoder)
    if may_splice and is_translator and has_built_in_decoder(model.network):
        may_shortlist = may_shortlist and bool(defaults["shortlist"])
        sources = processor.samples((3, 5)) if not processor.takes_ids else None
        rules = model._rules()
        decoder = SplicedDecoder(model.network, rules, may_shortlist, model.max_length, sources)
    if not (decoder and decoder.has_shortlist):
        defaults.pop("shortlist", None)
    if not model.has_token_outputs:
        (output,) = model.infer(ops.convert_to_tensor(processor.samples((2,))), None).values()
        shape = tuple(output.shape[1:])

    def infer(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = guarded(model, inputs)
        batch = model._batch_of(inputs)
        if processor.takes_ids and not model.has_token_outputs:
            return _encoded(model, shape, batch)
        if not defaults:
            return model.infer(batch, None)
        chosen = chosen_options(inputs, defaults)
        if decoder:
            outputs = model.infer(batch, SearchOptions(**chosen), external=decoder)  # type: ignore[call-arg]
        else:
            cache = [] if empty_cache is None else [inputs["cache"]]
            outputs = model.infer(batch, SearchOptions(**chosen), *cache)
        return outputs | {"sequences": ops.cast(outputs["sequences"], "int64")}

    inputs = [Input(*spec) for spec in processor.specs]
    inputs += option_inputs(defaults)
    outputs: dict[str, Any] = dict(model.output_axes)
    manifest = {"task": model.task, **model.stored_settings(*model.traits)}
    if empty_cache is not None:
        parts, heads, _, head_dim = manifest["empty_cache"] = empty_cache.shape
        inputs.append(Input("cache", "float32", (parts, heads, "known", head_dim), default=0.0))
        outputs["next_cache"] = (parts, heads, "next_known", head_dim)
    if defaults and not for_onnx:
        manifest["options"] = defaults
    files = {TOKENIZER: model.tokenizer.to_json()} if model.has_tokenizer else {}
    verify = verifier(model, defaults)
    encoder: SplicedEncoder | None = None
    if may_splice and _splices_encoder(model):
        if isinstance(model.network, ImageEncoder):
            encoder = SplicedUnpaddedEncoder(model.network, model._reads_first_token)
        else:
            manifest["skips_padding"] = _ignores_padding(model, decoder)
            encoder = SplicedEncoder(model.network, manifest["skips_padding"])
        infer = encoder.standing_in()(infer)
    return Program(
        model, infer, inputs, outputs, manifest, files, verify, encoder=encoder, decoder=decoder
    )


def option_inputs(defaults: Mapping[str, float]) -> list[Input]:
    """An optional input for each search option."""
    return [
        Input(name, "int64" if isinstance(value, int) else "float32", default=value)
        for name, value in defaults.items()
    ]


def chosen_options(
    inputs: Mapping[str, Tensor], defaults: Mapping[str, float]
) -> dict[str, Tensor]:
    """Those inputs, as the search takes them."""
    return {
        name: ops.cast(inputs[name], "int32" if isinstance(default, int) else "float32")
        for name, default in defaults.items()
    }


def _splices_encoder(model: Task) -> bool:
    """A caller's own task may call the encoder with masks that the writers do not take."""
    is_our_task = type(model).__module__.startswith("keras_xformer.")
    return is_our_task and has_built_in_encoder(model.network)


def _ignores_padding(model: Task, decoder: SplicedDecoder | None) -> bool:
    """Whether nothing reads the encoder's vectors at padding: they are pooled, or attended to."""
    if not model.processor.takes_ids:  # Its front end may have no padding at all.
        return False
    is_pooled = not model.has_token_outputs and model.network.pad_id == model.tokenizer.pad_id
    return is_pooled or decoder is not None


def _encoded(model: Task, shape: tuple[int, ...], ids: Tensor) -> dict[str, Tensor]:
    """`infer`, a few rows at a time, for a task whose output has this shape for each text."""
    (name,) = model.output_axes
    width = math.prod(shape)
    rows = in_pieces(lambda x: ops.reshape(model.infer(x, None)[name], (-1, width)), ids, width)
    return {name: ops.reshape(rows, (-1, *shape))}
