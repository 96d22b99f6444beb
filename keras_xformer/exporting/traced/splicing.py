"""Stand-ins for the network while the search is traced, and what takes their place afterwards."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import onnx_ir as ir
import tensorflow as tf
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.decoding.beam_search import CatchingUp, Prompts, Rows, Step
from keras_xformer.decoding.candidates import Head
from keras_xformer.exporting.direct import head
from keras_xformer.exporting.direct.builder import Builder, Symbol
from keras_xformer.exporting.direct.built_in import entry_of, heads_of
from keras_xformer.exporting.direct.encoder import EncoderWriter
from keras_xformer.exporting.direct.layers import Layers
from keras_xformer.exporting.direct.steps import DecoderSteps, StepRows, TranslatorSteps
from keras_xformer.exporting.onnx_editing import attribute, inputs, nodes, replace
from keras_xformer.exporting.program import Input
from keras_xformer.exporting.traced.passes.repairs import STAND_IN
from keras_xformer.layers.projection import flatten_tokens, unflatten_tokens
from keras_xformer.networks.shapes import AssembledDecoder
from keras_xformer.runtime.host_cache import ALLOWED, KNOWN, WITH_LOGITS, past_names

_SAMPLE_SHAPE = (4, 24)


class SplicedEncoder:
    """An encoder that is written as ONNX operators.

    Args:
        network: One that `has_built_in_encoder`.
        skips_padding: Whether nothing reads its vectors at padding.
    """

    def __init__(self, network: Any, skips_padding: bool) -> None:
        self._network, self._skips_padding = network, skips_padding

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Inside, a call of the encoder leaves a stand-in."""

        def through(inputs: Tensor, *, inputs_mask: Tensor, **_: Any) -> Tensor:
            tokens = flatten_tokens(inputs)
            (outputs,) = _stand_in("encoder", [tokens, inputs_mask], [("float32", tokens.shape)])
            return unflatten_tokens(outputs, inputs)

        vars(self._network.encoder)["_through"] = through
        try:
            yield
        finally:
            del vars(self._network.encoder)["_through"]

    def splice(self, g: Builder, stored: Mapping[int, ir.Value], opset: int) -> None:
        """Put the encoder in the place of its stand-ins."""
        layers = Layers(g, self._network, stored, opset, self._network.encoder)
        for node in _stand_ins(g.model, "encoder"):
            tokens, is_real = map(g.symbol, inputs(node))
            with g.before(node):
                outputs = EncoderWriter(layers, is_real, self._skips_padding).encode(tokens)
            replace(node.outputs[0], outputs.value)


class SplicedDecoder:
    """A `searches.ExternalNetwork` whose steps are written as ONNX operators.

    Args:
        network: One that `has_built_in_decoder`.
        may_shortlist: Whether a large vocabulary gets a shortlist.
        max_length: The most tokens that the network reads.
    """

    def __init__(self, network: Any, may_shortlist: bool, max_length: int) -> None:
        self._network, self._context = network, max_length
        self._size, self._width = network.embedding.input_dim, network.embedding.output_dim
        is_large = self._size >= head.MIN_TOKENS and self._size * self._width >= head.MIN_NUMBERS
        self.has_shortlist = may_shortlist and is_large
        self.has_host_cache = isinstance(network, AssembledDecoder)
        self.allowed: Tensor = None

    def cache_shape(self) -> tuple[int, int, int]:
        """The blocks, the key heads and their size."""
        key_heads, _, head_dim = heads_of(self._network.decoder.blocks[0].self_attention)
        return len(self._network.decoder.blocks), key_heads, head_dim

    def host_inputs(self) -> list[Input]:
        """The optional inputs through which a host drives the search. See `KeyValueCache`."""
        if not self.has_host_cache:
            return []
        blocks, key_heads, head_dim = self.cache_shape()
        shape = ("past_rows", key_heads, "capacity", head_dim)
        return [
            Input(ALLOWED, "bool", ("allowed_rows", self._size), default=0),
            Input(KNOWN, "int64", ("known_rows",), default=0),
            Input(WITH_LOGITS, "int64", default=0),
            *(
                Input(name, "float32", shape, default=0)
                for pair in past_names(blocks)
                for name in pair
            ),
        ]

    # While the search is traced.

    def for_prompts(self, prompts: Prompts, first: Tensor, beams: Tensor) -> Step:
        given = [prompts.tokens, prompts.offsets, prompts.limits, first, beams]
        return self._stepping(given)

    def for_sources(self, memory: Any, beams: Tensor) -> Step:
        keys_and_values, is_real = memory
        return self._stepping([beams, is_real, *keras.tree.flatten(keys_and_values)])

    def _stepping(self, given: Sequence[Tensor]) -> Step:
        (begun,) = _stand_in("start", given, [("int32", ())])

        def step(rows: Rows, cache: Any) -> Any:
            given = [rows.prefixes, rows.position, rows.sentences, rows.origins, begun]
            outputs = [("float32", (None, self._width)), ("bool", ())]
            hidden, is_behind = _stand_in("step", given, outputs)
            cache = CatchingUp(is_behind) if isinstance(cache, CatchingUp) else cache
            logits = ("float32", (None, self._size))
            if not self.has_shortlist:
                return _stand_in("head", [hidden], [logits])[0], cache
            outputs = [logits, ("float32", (None, None)), ("int32", (None, None))]
            return Head(self._size, lambda *how: _stand_in("head", [hidden, *how], outputs)), cache

        return step

    # Once it is converted.

    def splice(self, g: Builder, stored: Mapping[int, ir.Value], opset: int) -> None:
        """Put the network in the place of its stand-ins."""
        model = g.model
        found = {attribute(x.outputs[0], "token"): x for x in nodes(model, STAND_IN)}
        (loop,) = (
            x
            for x in model.graph
            if x.op_type == "Loop" and x.attributes["body"].value is found["step"].graph
        )
        layers, kind = (
            Layers(g, self._network, stored, opset),
            DecoderSteps if self.has_host_cache else TranslatorSteps,
        )
        with g.before(loop):
            steps = kind(layers, loop, self._context, [*map(g.symbol, inputs(found["start"]))])
        with g.before(found["step"]):
            prefixes, position, sentences, origins = map(g.integers, inputs(found["step"])[:4])
            hidden = steps.step(StepRows(prefixes, g.reshape(position, 1), sentences, origins))
            if isinstance(steps, DecoderSteps):
                replace(found["step"].outputs[1], g.Squeeze(steps.is_behind).value)
        with g.before(found["head"]):
            results = self._write_head(layers, hidden, inputs(found["head"])[1:])
        for old, new in zip(found["head"].outputs, results, strict=True):
            replace(old, new.value)
        if isinstance(steps, DecoderSteps):
            steps.logits.update(results[0])
            _add_cache_outputs(g, steps)

    def _write_head(self, layers: Layers, hidden: Symbol, how: list[ir.Value]) -> list[Symbol]:
        g, output = layers.g, head.Head(layers)
        if not self.has_shortlist:
            return [output.logits(hidden)]
        # Each way gets all rows or none. In a branch, a runtime would not prepare its weights.
        is_short, count = (g.reshape(g.integers(x), 1) for x in how)
        rows = g.size(hidden, 0)
        short, whole = g.split(hidden, g.sizes(rows * is_short, rows - rows * is_short), 0, 2)
        count = g.Max(count * is_short, 1)
        return [output.logits(whole), *output.shortlist(short, count, self._sample_hidden())]

    def _sample_hidden(self) -> Any:
        """What the output product is given for some random tokens."""
        network, random = self._network, np.random.default_rng(0)
        ids = ops.convert_to_tensor(
            random.integers(self._size // 8, size=_SAMPLE_SHAPE)[:, : self._context]
        )
        context = [] if self.has_host_cache else [network._encode(ids, False)[0]]
        hidden = network.decoder(
            entry_of(network).run(network.embedding(ids), False), *context, training=False
        )
        return ops.convert_to_numpy(hidden).reshape(-1, self._width) * np.float32(
            getattr(network, "output_scale", 1)
        )


def _add_cache_outputs(g: Builder, steps: DecoderSteps) -> None:
    """A file's outputs are fixed, so the host's new keys and values come after the scores."""
    graph = g.model.graph
    end = ir.node("Identity", [graph.inputs[0]])
    graph.append(end)
    with g.before(end):
        for index, old in enumerate(graph.outputs):
            if old.name == "scores":
                new = g.Concat(old, steps.for_host(), axis=0).value
            elif old.name == "next_cache":
                new = steps.next_cache().value
            else:
                continue
            old.name, new.name, new.type = new.name, old.name, old.type
            graph.outputs[index] = new


def _stand_ins(model: ir.Model, name: str) -> list[ir.Node]:
    return [x for x in nodes(model, STAND_IN) if attribute(x.outputs[0], "token") == name]


def _stand_in(name: str, given: Sequence[Any], outputs: Sequence[tuple[str, Any]]) -> list[Tensor]:
    """An operator that every converter leaves as it is."""
    tensors, dtypes = [*map(tf.convert_to_tensor, given)], [dtype for dtype, _ in outputs]
    results = tf.raw_ops.PyFuncStateless(input=tensors, token=name, Tout=dtypes)
    for result, (_, shape) in zip(results, outputs, strict=True):
        result.set_shape(shape)
    return list(results)
