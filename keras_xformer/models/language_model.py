"""The text generation task."""

import itertools
from collections.abc import Iterable
from typing import Any, ClassVar

import keras
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.decoding.networks import generate
from keras_xformer.layers.positional_encoding import position_limit
from keras_xformer.layers.recording import recording
from keras_xformer.models.networks import DecoderOnly
from keras_xformer.models.writer import Writer
from keras_xformer.runtime.generation import GenerationMethods
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.training import TokenCrossentropy
from keras_xformer.training.datasets import Windows


@register
class LanguageModel(Writer, GenerationMethods):
    """Learns to continue text. Called on ids, it gives the logits of each next token.

    Args:
        tokenizer: Train it with `keep_spaces=True` or `characters=True` to keep line ends.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        search_options: Defaults for `generate` and for exports, such as `{"top_p": 0.9}`.
        **arguments: See `TaskArguments`. A `network` maps ids to logits of shape
            `(batch, length, len(tokenizer))`. `max_length`, the context, is 64 by default.
    """

    _default_max_length = 64
    _tiny: ClassVar = {"intermediate_dim": 512, "dropout": 0.0}

    def _new_network(self, **settings: Any) -> keras.Model:
        return DecoderOnly(len(self.tokenizer), **settings)

    def _inspect(self, network: keras.Model) -> int | None:
        with recording() as records:
            self._check_logits(network(ops.ones((1, 2), "int32"), training=False), "network(ids)")
        return position_limit(records, 2)

    def _default_loss(self) -> keras.Loss:
        return TokenCrossentropy()

    def dataset(
        self,
        texts: Iterable[str],
        batch_size: int = 12,
        *,
        steps: int | None = None,
        seed: int | None = None,
    ) -> Windows:
        """Batches of `(ids, next_ids)`: windows of `max_length` tokens, in random order.

        Args:
            texts: Documents of any length. They are joined, each followed by the end token.
            batch_size: Windows in a batch.
            steps: Batches in an epoch. By default, enough to cover the text once.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        documents = (ids for ids in self.tokenizer.encode_batch(texts) if len(ids) > 1)
        ids = list(itertools.chain.from_iterable(documents))
        return Windows(ids, self.max_length, batch_size, steps, seed)

    def infer(self, ids: Tensor, options: SearchOptions) -> dict[str, Tensor]:
        found = generate(self.network, ids, options, self.max_length)
        return dict(zip(self.output_axes, found, strict=True))
