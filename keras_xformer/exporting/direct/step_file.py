"""A language model's step file: one forward pass over new tokens and a KV cache.

A host runs the search. The inputs and outputs have the names that onnxruntime-genai expects.
"""

import functools
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from keras_xformer import __version__
from keras_xformer.exporting.direct.builder import END, FLOAT, INT, Builder, Symbol
from keras_xformer.exporting.direct.built_in import has_built_in_decoder
from keras_xformer.exporting.direct.step_head import StepHead
from keras_xformer.exporting.direct.step_layers import Lengths, StepLayers, cache_sizes
from keras_xformer.exporting.onnx_saving import save_onnx, save_step_file
from keras_xformer.exporting.opsets import BLOCKS_OPSET
from keras_xformer.lazy_numpy import Floats
from keras_xformer.models.search_task import SearchTask
from keras_xformer.networks.shapes import AssembledDecoder
from keras_xformer.runtime.manifest import MANIFEST, TOKENIZER, write_manifest
from keras_xformer.runtime.step_file import KEPT_LOGITS, SHORTLIST, STEP_FILE, cache_names


def suits_step_file(model: Any) -> bool:
    """Whether it is a language model that computes nothing but what the writers know."""
    return (
        isinstance(model, SearchTask)
        and type(model).infer.__module__.startswith("keras_xformer.")
        and isinstance(model.network, AssembledDecoder)
        and type(model.network).call is AssembledDecoder.call
        and has_built_in_decoder(model.network)
    )


def write_step_file(model: SearchTask, path: Path, samples: Floats, is_final: bool) -> None:
    """Write it in float32. One that is yet to be quantised gets no shortlist, and a data file.

    A shortlist is fitted to the `samples`, which are some of the network's last hidden vectors.
    """
    g = Builder.for_new_model(model.name, BLOCKS_OPSET)
    layers = StepLayers(g, model.network, model.max_length)
    head = StepHead(layers)
    hidden = _ForwardPass(layers).write()
    if is_final and head.is_large and model.default_options().shortlist:
        is_short = g.input(SHORTLIST, INT, (), default=0)
        logits = head.logits_by_shortlist(hidden, is_short, samples)
    else:
        logits = head.logits(hidden)
    g.output("logits", logits, ("batch", "kept", model.network.embedding.input_dim))
    g.model.graph.outputs.insert(0, g.model.graph.outputs.pop())
    common.RemoveUnusedNodesPass()(g.model)

    manifest = {"task": model.task, **model.stored_settings(*model.traits)}
    manifest["search_rules"] = model.token_rules()._asdict()
    manifest[STEP_FILE] = cache_sizes(model.network)
    g.model.producer_name, g.model.producer_version = "keras_xformer", __version__
    g.model.metadata_props[MANIFEST] = write_manifest(**manifest)
    g.model.metadata_props[TOKENIZER] = model.tokenizer.to_json()
    if is_final:
        save_step_file(g.model, path)
    else:
        save_onnx(g.model, path, embedded=False)


class _ForwardPass:
    """Declares the inputs and the cache's outputs, and writes all that leads up to the head."""

    def __init__(self, layers: StepLayers) -> None:
        self._layers, g = layers, layers.g
        self._ids = g.input("input_ids", INT, ("batch", "length"))
        mask = g.input("attention_mask", INT, ("batch", "total_length"))
        given, self._present_names = zip(*cache_names(len(layers.blocks)), strict=True)
        self._past = [g.input(name, FLOAT, self._shape("past")) for name in given]
        self._first_kept = g.Neg(g.reshape(g.input(KEPT_LOGITS, INT, (), default=0), 1))

        self._length = g.size(self._ids, 1)
        self._row_lengths = g.ReduceSum(mask, [1], keepdims=0)
        # The attention takes a call for a prefill if the total is the number of new tokens.
        total = g.Max(g.ReduceMax(self._row_lengths), self._length)
        last_positions = g.Max(self._row_lengths - 1, 0)
        self._lengths = Lengths(
            *(g.Cast(x, to=ir.DataType.INT32) for x in (last_positions, g.Squeeze(total)))
        )

    def _shape(self, part: str) -> tuple[int | str, ...]:
        return ("batch", self._layers.key_heads, f"{part}_length", self._layers.padded_head_dim)

    def write(self) -> Symbol:
        """The last hidden vectors of the positions that are kept."""
        layers, x = self._layers, self._embed()
        for index, block in enumerate(layers.blocks):
            attention = functools.partial(self._attention, index)
            x = layers.residual(block, block.self_attention_norm, x, attention)
            if index == len(layers.blocks) - 1:
                x = layers.g.Slice(x, self._first_kept, [END], [1])  # No token looks at the others.
            x = layers.feed_forward(block, x)
        return layers.norm(layers.stack.output_norm, x)

    def _embed(self) -> Symbol:
        g, network = self._layers.g, self._layers.network
        size, encoding = network.embedding.input_dim, network.entry.positions
        ids = g.reshape(self._ids, -1)
        ids = _within(g, ids, size, f"An id is outside the vocabulary of {size} tokens")
        past_lengths = g.Max(self._row_lengths - self._length, 0)
        positions = g.reshape(g.Unsqueeze(past_lengths, [1]) + g.count_to(self._length), -1)
        if encoding is not None and (limit := encoding.max_length):
            positions = _within(g, positions, limit, f"A text is longer than {limit} tokens")
        x = self._layers.embed(ids, positions)
        return g.reshape(x, g.Shape(self._ids), network.embedding.output_dim)

    def _attention(self, index: int, x: Symbol) -> Symbol:
        layers, own = self._layers, slice(2 * index, 2 * index + 2)
        keys, values = self._past[own]
        attention = layers.blocks[index].self_attention
        heads, present = layers.cached_attention(attention, x, (keys, values), self._lengths)
        for name, part in zip(self._present_names[own], present, strict=True):
            layers.g.output(name, part, self._shape("present"))
        return layers.attention_output(attention, heads)


def _within(g: Builder, indices: Symbol, size: int, message: str) -> Symbol:
    """The indices, through a lookup that fails unless they are from 0 up to `size`.

    A table's own lookup would count a negative index from the end, and give zeros if quantised.
    """
    checked = g.Gather(g.Range(0, size, 1), g.Where(indices < 0, size, indices))
    node = checked.value.producer()
    assert node is not None
    node.name = f"Refused: {message}."  # The runtime's error quotes it.
    return checked
