"""Stand-ins for built-in stacks while a task is traced, and what takes their place after."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import onnx_ir as ir
import tensorflow as tf
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.decoding.beam_search import Rows, Step
from keras_xformer.decoding.candidates import Head
from keras_xformer.decoding.rules import SearchRules
from keras_xformer.exporting.direct import head
from keras_xformer.exporting.direct.builder import Builder, Symbol
from keras_xformer.exporting.direct.built_in import long_source_length
from keras_xformer.exporting.direct.encoder import EncoderWriter
from keras_xformer.exporting.direct.layers import Layers
from keras_xformer.exporting.direct.translator import StepRows, TranslatorSteps
from keras_xformer.exporting.direct.unpadded import encode_unpadded
from keras_xformer.exporting.onnx_editing import attribute, inputs, nodes, replace
from keras_xformer.exporting.traced.passes.repairs import STAND_IN
from keras_xformer.layers.projection import flatten_tokens, unflatten_tokens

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
        vars(self._network.encoder)["_through"] = self._through
        try:
            yield
        finally:
            del vars(self._network.encoder)["_through"]

    def _through(self, inputs: Tensor, **options: Any) -> Tensor:
        tokens, is_real = flatten_tokens(inputs), options["inputs_mask"]
        (outputs,) = _stand_in("encoder", [tokens, is_real], [("float32", tokens.shape)])
        return unflatten_tokens(outputs, inputs)

    def splice(self, g: Builder, stored: Mapping[int, ir.Value], opset: int) -> None:
        """Put the encoder in the place of its stand-ins."""
        layers = Layers(g, self._network, stored, opset, self._network.encoder)
        for node in _stand_ins(g.model, "encoder"):
            with g.before(node):
                outputs = self._write(layers, *map(g.symbol, inputs(node)))
            replace(node.outputs[0], outputs.value)

    def _write(self, layers: Layers, tokens: Symbol, *mask: Symbol) -> Symbol:
        if length := long_source_length(self._network):
            return encode_unpadded(layers, tokens, length, first_only=False)
        return EncoderWriter(layers, mask[0], self._skips_padding).encode(tokens)


class SplicedDecoder:
    """A translator's decoder, as a `searches.ExternalNetwork` that is written as ONNX operators.

    Args:
        network: An encoder-decoder that `has_built_in_decoder`.
        rules: Those of its search.
        may_shortlist: Whether a large vocabulary gets a shortlist.
        max_length: The most tokens that the network reads.
        sources: A sample of them, unless they are ids.
    """

    def __init__(
        self,
        network: Any,
        rules: SearchRules,
        may_shortlist: bool,
        max_length: int,
        sources: Any = None,
    ) -> None:
        self._network, self._max_length, self._sources = network, max_length, sources
        self._size, self._width = network.embedding.input_dim, network.embedding.output_dim
        is_large = self._size >= head.MIN_TOKENS and self._size * self._width >= head.MIN_NUMBERS
        self.has_shortlist = may_shortlist and is_large
        self._apart = rules.singled_out(self._size)

    def for_sources(self, memory: Any, beams: Tensor) -> Step:
        """A step that leaves stand-ins while the search is traced."""
        keys_and_values, is_real = memory
        given = [beams, is_real, *keras.tree.flatten(keys_and_values)]
        (begun,) = _stand_in("start", given, [("int32", ())])

        def step(rows: Rows, cache: Any) -> Any:
            given = [rows.prefixes, rows.position, rows.sentences, rows.origins, begun]
            (hidden,) = _stand_in("step", given, [("float32", (None, self._width))])
            logits = ("float32", (None, self._size))
            if not self.has_shortlist:
                return _stand_in("head", [hidden], [logits])[0], cache
            outputs = [logits, ("float32", (None, None)), ("int32", (None, None))]
            return Head(self._size, lambda *how: _stand_in("head", [hidden, *how], outputs)), cache

        return step

    def splice(self, g: Builder, stored: Mapping[int, ir.Value], opset: int) -> None:
        """Put the decoder in the place of its stand-ins."""
        (start,), (step,), (output,) = (_stand_ins(g.model, x) for x in ("start", "step", "head"))
        (loop,) = (x for x in nodes(g.model, "Loop") if x.attributes["body"].value is step.graph)
        layers = Layers(g, self._network, stored, opset)
        with g.before(loop):
            steps = TranslatorSteps(layers, loop, [*map(g.symbol, inputs(start))])
        with g.before(step):
            prefixes, position, sentences, origins = map(g.integers, inputs(step)[:4])
            hidden = steps.step(StepRows(prefixes, g.reshape(position, 1), sentences, origins))
        with g.before(output):
            results = self._write_head(layers, hidden, inputs(output)[1:])
        for old, new in zip(output.outputs, results, strict=True):
            replace(old, new.value)

    def _write_head(self, layers: Layers, hidden: Symbol, how: list[ir.Value]) -> list[Symbol]:
        g, output = layers.g, head.Head(layers)
        if not self.has_shortlist:
            return [output.logits(hidden)]
        # Each way gets all rows or none. In a branch, a runtime would not prepare its weights.
        is_short, count = (g.reshape(g.integers(x), 1) for x in how)
        rows = g.size(hidden, 0)
        short, whole = g.split(hidden, g.sizes(rows * is_short, rows - rows * is_short), 0, 2)
        count = g.Max(count * is_short, 1)
        shortlist = output.shortlist(short, count, self._sample_hidden(), self._apart)
        return [output.logits(whole), *shortlist]

    def _sample_hidden(self) -> Any:
        """What the output matmul is given for some random tokens."""
        network, random = self._network, np.random.default_rng(0)
        ids = ops.convert_to_tensor(
            random.integers(self._size // 8, size=_SAMPLE_SHAPE)[:, : self._max_length]
        )
        sources = ids if self._sources is None else ops.convert_to_tensor(self._sources)
        embedded = network.target_entry.run(network.embedding(ids[: len(sources)]), False)
        hidden = network.decoder(embedded, network._encode(sources, False)[0], training=False)
        rows = ops.convert_to_numpy(hidden).reshape(-1, self._width)
        return rows * np.float32(network.output_scale)


class SplicedUnpaddedEncoder(SplicedEncoder):
    """One whose rows all have the same length, and no mask.

    With `first_only`, it gives only the first vector of each.
    """

    def __init__(self, network: Any, first_only: bool) -> None:
        super().__init__(network, skips_padding=False)
        self._first_only, self._length = first_only, 0

    def _through(self, inputs: Tensor, **_: Any) -> Tensor:
        (_batch, self._length, width), tokens = inputs.shape, flatten_tokens(inputs)
        (outputs,) = _stand_in("encoder", [tokens], [("float32", tokens.shape)])
        return ops.reshape(outputs, (-1, 1 if self._first_only else self._length, width))

    def _write(self, layers: Layers, tokens: Symbol, *_: Symbol) -> Symbol:
        return encode_unpadded(layers, tokens, self._length, self._first_only)


def _stand_ins(model: ir.Model, name: str) -> list[ir.Node]:
    return [x for x in nodes(model, STAND_IN) if attribute(x.outputs[0], "token") == name]


def _stand_in(name: str, given: Sequence[Any], outputs: Sequence[tuple[str, Any]]) -> list[Tensor]:
    """An operator that every converter leaves as it is."""
    tensors, dtypes = [*map(tf.convert_to_tensor, given)], [dtype for dtype, _ in outputs]
    results = tf.raw_ops.PyFuncStateless(input=tensors, token=name, Tout=dtypes)
    for result, (_, shape) in zip(results, outputs, strict=True):
        result.set_shape(shape)
    return list(results)
