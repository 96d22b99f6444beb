"""The forward passes of the networks that write text: whole, and step by step with a cache.

Presets and checkpoints differ only in how tokens enter and leave their stacks.
"""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.layers.tokens import flatten_tokens, unflatten_tokens
from keras_xformer.models.stacks import Decoder, Encoder


class _Passes:
    decoder: Decoder
    _embed_target: Callable[..., Tensor]  # From `ids, training, position=0` to the stack's inputs.
    _target_mask: Callable[[Tensor], Tensor | None]
    _project: Callable[[Tensor], Tensor]  # From `(tokens, width)` to logits.

    def _logits(self, x: Tensor) -> Tensor:
        return unflatten_tokens(self._project(flatten_tokens(x)), x)


class EncoderDecoderPasses(_Passes):
    """Maps `[source_ids, target_ids]` to the logits of each next target token."""

    encoder: Encoder
    pad_id: int
    _embed_source: Callable[..., Tensor]

    def call(self, inputs: tuple[Tensor, Tensor], training: bool | None = None) -> Tensor:
        source_ids, target_ids = inputs
        context, source_mask = self._encode(source_ids, training)
        x = self.decoder(
            self._embed_target(target_ids, training),
            context,
            inputs_mask=self._target_mask(target_ids),
            context_mask=source_mask,
            training=training,
        )
        return self._logits(x)

    def start_decoding(
        self, source_ids: Tensor, rows: int | Tensor, capacity: int | None = None
    ) -> tuple[Any, Any]:
        """Encode the sources. Returns the `memory` and the empty `cache` for `decode_step`.

        Args:
            source_ids: `(batch, length)`.
            rows: How many targets will be decoded: the same number for each source.
            capacity: The number of target tokens to preallocate for, if shapes must not change.
        """
        context, source_mask = self._encode(source_ids, False)
        memory = (self.decoder.project_context(context), source_mask)
        return memory, self.decoder.empty_cache(rows, capacity)

    def decode_step(
        self, target_ids: Tensor, position: int | Tensor, memory: Any, cache: Any
    ) -> tuple[Tensor, Any]:
        """The logits of new tokens that follow `position` cached ones, and the updated cache."""
        context, source_mask = memory
        x = self._embed_target(target_ids, False, position)
        x, cache = self.decoder.step(x, cache, position, context, context_mask=source_mask)
        return self._logits(x), cache

    def _encode(self, ids: Tensor, training: bool | None) -> tuple[Tensor, Tensor]:
        x, mask = self._embed_source(ids, training), ops.not_equal(ids, self.pad_id)
        return self.encoder(x, inputs_mask=mask, training=training), mask


class DecoderPasses(_Passes):
    """Maps ids to the logits of each next token."""

    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        x, mask = self._embed_target(ids, training), self._target_mask(ids)
        return self._logits(self.decoder(x, inputs_mask=mask, training=training))

    def start_decoding(self, rows: int | Tensor) -> Any:
        """The empty cache for `decode_step`."""
        return self.decoder.empty_cache(rows)

    def fixed_cache(self, rows: int | Tensor, capacity: int) -> Any:
        """The same with room for `capacity` tokens, for when shapes must not change."""
        return self.decoder.empty_cache(rows, capacity)

    def decode_step(self, ids: Tensor, position: int | Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Read tokens after `position` cached ones. Returns the last one's logits and the cache."""
        x, cache = self.decoder.step(self._embed_target(ids, False, position), cache, position)
        return self._project(x[:, -1]), cache
