"""The task of filling masks, by which an encoder is pretrained."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Unpack

import keras
from keras import ops

from keras_xformer.backend import FIXED_SHAPES, Tensor, few_rows, pick, register
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.inputs.texts import in_aligned_runs
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.layers.projection import flatten_tokens, unflatten_tokens
from keras_xformer.models.head_task import HeadArguments, HeadTask
from keras_xformer.networks.sized import EncoderOnly
from keras_xformer.tasks.fill import MAX_LOGITS, FillingMethods
from keras_xformer.training.datasets import Example
from keras_xformer.training.keras_losses_and_metrics import OutputKind
from keras_xformer.training.losses import ClassCrossentropy, Perplexity, TokenAccuracy
from keras_xformer.training.pieces import MaskedPieces

_LEAST_LENGTH = 4


@register
class MaskedLanguageModel(HeadTask, FillingMethods):
    """Learns to restore hidden tokens, from text without labels.

    Called on ids, it gives `(batch, length, vocabulary)` logits. Called on ids and on some of their
    positions, as in training, it gives the logits of those positions only.

    Args:
        tokenizer: Any that `Tokenizer.train` made. Its start token serves as the mask.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        mask_rate: The share of each text's tokens that it must restore: 0.3, or BERT's 0.15 from a
            checkpoint.
        hidden_activation: That of a square layer, `hidden`, before the output.
        **arguments: See `HeadArguments`. A `network` maps ids to a vector for each token. If it has
            an `embedding` of the tokens, that gives the logits too. `max_length` is 128 by default.
    """

    _tiny: ClassVar = HeadTask._tiny | {"dropout": 0.0}  # The masks are noise enough.
    _default_max_length = 128
    _needs_labels = False

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        mask_rate: float = 0.3,
        hidden_activation: str | None = "gelu",
        **arguments: Unpack[HeadArguments],
    ) -> None:
        arguments.setdefault("hidden_norm_epsilon", 1e-5)
        super().__init__(tokenizer, preset, hidden_activation=hidden_activation, **arguments)
        if tokenizer.mask_id is None:
            raise ValueError("This task needs a tokenizer that has a mask token.")
        if not 0 < mask_rate < 1:
            raise ValueError(f"`mask_rate` must be between 0 and 1, but is {mask_rate!r}.")
        if self.max_length < _LEAST_LENGTH:
            raise ValueError(f"`max_length` must be at least {_LEAST_LENGTH}.")
        self.mask_rate = mask_rate
        embedding = getattr(self.network, "embedding", None)
        shape = (len(tokenizer), self._vector_width)
        self._is_tied = isinstance(embedding, keras.layers.Embedding) and shape == (
            embedding.input_dim,
            embedding.output_dim,
        )
        if self._is_tied:
            self.output_bias = self.add_weight((len(tokenizer),), "zeros", name="output_bias")
        else:
            self.head = self._dense("head", len(tokenizer))
        self.build()

    def _logits(self, x: Tensor) -> Tensor:
        tokens = self._before_head(flatten_tokens(ops.cast(x, self.compute_dtype)))
        if not self._is_tied:
            return unflatten_tokens(self.head(tokens), x)
        embedding = self.network.embedding
        if isinstance(embedding, keras.layers.ReversibleEmbedding):
            logits = embedding(tokens, reverse=True)
        elif embedding.quantization_mode:
            raise ValueError("Keras's `quantize` breaks this model. Use `export(quantize=...)`.")
        elif few_rows.is_quicker() and tokens.dtype == embedding.variable_dtype == "float32":
            logits = few_rows.tied_logits(tokens, embedding.embeddings)
        else:
            logits = ops.matmul(tokens, ops.transpose(ops.cast(embedding.embeddings, tokens.dtype)))
        return unflatten_tokens(logits + ops.cast(self.output_bias, logits.dtype), x)

    def _token_ids(self, inputs: Any) -> list[Tensor]:
        return [inputs[0] if isinstance(inputs, list | tuple) else inputs]

    def _compute(self, inputs: Any, training: bool | None) -> Tensor:
        x = self.network(self._token_ids(inputs)[0], training=training)
        return self._logits(pick(x, inputs[1]) if isinstance(inputs, list) else x)

    def infer(self, ids: Tensor, options: None = None) -> dict[str, Tensor]:
        """The logits of each row's masks, in their order. The places after a row's last hold 0."""
        is_mask = ops.cast(ops.equal(ids, self.tokenizer.mask_id), "int32")
        most = ops.shape(ids)[1] if FIXED_SHAPES else ops.maximum(ops.max(ops.sum(is_mask, 1)), 1)
        numbers = ops.reshape(ops.arange(most, dtype="int32") + 1, (1, -1, 1))
        ranks = ops.expand_dims(ops.cumsum(is_mask, axis=1) * is_mask, 1)
        chosen = ops.cast(ops.equal(ranks, numbers), "float32")  # (batch, masks, length)
        x = ops.matmul(chosen, self._infer_tokens(ids, lambda x: x, self._vector_width))
        logits = ops.cast(self._logits(x), "float32")
        return {"logits": logits * ops.max(chosen, axis=2, keepdims=True)}

    def _request_checks(self, ids: Tensor) -> dict[str, Tensor]:
        masks = ops.sum(ops.cast(ops.equal(ids, self.tokenizer.mask_id), "int32"), axis=1)
        most = MAX_LOGITS // len(self.tokenizer)
        places = ops.shape(ids)[0] * ops.maximum(ops.max(masks), 1)
        return {f"A request may hold {most} masks with their padding": places <= most}

    def _network_to_reuse(self) -> dict[str, Any]:
        """A task with few labels needs the dropout that the preset did without."""
        described = super()._network_to_reuse()
        if type(self.network) is EncoderOnly and not self.network.dropout:
            described["config"]["dropout"] = HeadTask._tiny["dropout"]
        return described

    def _default_loss(self) -> keras.Loss:
        return ClassCrossentropy()

    def _default_metrics(self) -> list[Any]:
        return [TokenAccuracy(pad_id=None), Perplexity(pad_id=None)]

    def _token_weights(self, y: Tensor, sample_weight: Tensor | None) -> Tensor | None:
        return sample_weight

    def _output_kind(self) -> OutputKind:
        return "classes"

    def _dataset_of(self, texts: Iterable[Any], labels: Any, **options: Any) -> MaskedPieces:
        if labels is not None:
            raise ValueError("A masked language model learns from its texts alone, so give no `y`.")
        return self.dataset(texts, **options)

    @counting_unspelled()
    def dataset(
        self,
        texts: Iterable[str],
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        seed: int | None = None,
    ) -> MaskedPieces:
        """Batches of `((ids, positions), true_ids, weights)`, with new masks in each epoch.

        Args:
            texts: Of any length. One of over `max_length` tokens is cut into equal pieces.
            batch_size: Texts in a batch: 64, or 32 from a checkpoint. Above 64 tokens, longer
                texts come in smaller batches.
            batch_tokens: In place of `batch_size`: the most tokens, padding included.
            seed: For the shuffling and the masks. By default it follows
                `keras.utils.set_random_seed`.
        """

        def examples(texts: list[str]) -> Iterator[list[Example]]:
            return ([(ids,) for ids in pieces] for pieces in self._pieces(texts))

        pieces = in_aligned_runs(examples, texts=texts)
        size = self._batch_size(batch_size, batch_tokens)
        return MaskedPieces(pieces, size, seed, self.tokenizer, self.mask_rate)
