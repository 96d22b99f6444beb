"""Blocks in a row."""

from collections.abc import Sequence
from typing import Any, ClassVar

from keras_xformer.backend import Shape, Tensor, register
from keras_xformer.layers.attention import KeyValues
from keras_xformer.layers.base import SequenceLayer, build_once, given
from keras_xformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_xformer.layers.norm_and_dropout import RMSNorm, SandwichNorm


class _Stack(SequenceLayer):
    block_class: ClassVar[type]
    _config_layers = ("blocks",)

    def __init__(self, blocks: Sequence[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        kind = self.block_class.__name__
        if not (
            isinstance(blocks, Sequence)
            and blocks
            and all(isinstance(block, self.block_class) for block in blocks)
        ):
            raise ValueError(f"`blocks` must be like `[{kind}(8, 2048) for _ in range(6)]`.")
        self.blocks = list(blocks)
        # A pre-norm block leaves its output unnormalised.
        last = blocks[-1]
        norm = last.new_norm("output_norm") if last.normalize_first else None
        if isinstance(norm, SandwichNorm):  # No sublayer follows, so one of its norms is enough.
            norm = RMSNorm(norm.epsilon, dtype=norm.dtype_policy, name=norm.name)
        self.output_norm = norm

    def _build(self, inputs_shape: Shape, *context_shape: Shape | None) -> None:
        for block in self.blocks:
            build_once(block, inputs_shape, *context_shape)
        build_once(self.output_norm, inputs_shape)

    def _finish(self, x: Tensor) -> Tensor:
        return x if self.output_norm is None else self.output_norm(x)

    def _through(self, x: Tensor, *context: Tensor | None, **options: Any) -> Tensor:
        for block in self.blocks:
            x = block(x, *context, **options)
        return self._finish(x)

    def attention_weights(self, inputs: Tensor, *context: Tensor, **masks: Tensor) -> list[Any]:
        """What each block's `attention_weights` returns for these arguments, first block first."""
        weights = []
        for block in self.blocks:
            weights.append(block.attention_weights(inputs, *context, **masks))
            inputs = block(inputs, *context, **masks, training=False)
        return weights


@register
class Encoder(_Stack):
    """Any number of `EncoderBlock`s, called like one. Pre-norm blocks get a final norm.

    Args:
        blocks: Such as `[EncoderBlock(8, 2048) for _ in range(6)]`.
    """

    block_class = EncoderBlock

    def build(self, input_shape: Shape) -> None:
        self._build(input_shape)

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        masks = {"mask": mask, "inputs_mask": inputs_mask, "attention_mask": attention_mask}
        masks |= given(attention_bias=attention_bias)
        return self._through(inputs, **masks, training=training)


@register
class Decoder(_Stack):
    """Any number of `DecoderBlock`s, called and stepped like one. Pre-norm blocks get a final norm.

    Args:
        blocks: Such as `[DecoderBlock(8, 2048) for _ in range(6)]`.
    """

    block_class = DecoderBlock

    def build(self, inputs_shape: Shape, context_shape: Shape | None = None) -> None:
        self._build(inputs_shape, context_shape)

    def call(
        self,
        inputs: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        attention_bias: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        masks = {"mask": mask, "inputs_mask": inputs_mask, "attention_mask": attention_mask}
        masks |= given(attention_bias=attention_bias, cross_attention_mask=cross_attention_mask)
        return self._through(inputs, context, **masks, context_mask=context_mask, training=training)

    def project_context(self, context: Tensor) -> tuple[KeyValues, ...]:
        """Each block's `project_context`."""
        return tuple(block.project_context(context) for block in self.blocks)

    def empty_cache(
        self, batch_size: int | Tensor, capacity: int | None = None
    ) -> tuple[KeyValues, ...]:
        """Each block's `empty_cache`."""
        return tuple(block.empty_cache(batch_size, capacity) for block in self.blocks)

    def step(
        self,
        inputs: Tensor,
        cache: Sequence[KeyValues],
        position: int | Tensor,
        memory: Sequence[KeyValues] | None = None,
        *,
        context_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, tuple[KeyValues, ...]]:
        """`DecoderBlock.step`, through all blocks."""
        masks = {"context_mask": context_mask, "attention_mask": attention_mask}
        x, updated = inputs, []
        for i, block in enumerate(self.blocks):
            block_memory = None if memory is None else memory[i]
            x, block_cache = block.step(x, cache[i], position, block_memory, **masks)
            updated.append(block_cache)
        return self._finish(x), tuple(updated)
