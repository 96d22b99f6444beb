"""The text generation task."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer.backend import FIXED_SHAPES, Tensor, register
from keras_xformer.data.in_memory import as_rows, check_column, peeked
from keras_xformer.data.lines import InputFile, in_runs
from keras_xformer.decoding.probing import Probe, trial_targets
from keras_xformer.decoding.searches import generate
from keras_xformer.generation.decoder import Decoder, TokenRules
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.inputs.texts import counting_from
from keras_xformer.models.keras_decoder import KerasDecoder, empty_stack, padded_length
from keras_xformer.models.search_task import SearchTask
from keras_xformer.models.text_task import TextTask
from keras_xformer.networks.sized import DecoderOnly
from keras_xformer.tasks.generate import GenerationMethods, are_conversations
from keras_xformer.training.datasets import Batches
from keras_xformer.training.losses import TokenCrossentropy
from keras_xformer.training.windows import Windows

# A checkpoint's context can be thousands of tokens, whose logits would not fit in memory.
_FINE_TUNING_WINDOW = 256


@register
class LanguageModel(SearchTask, TextTask, GenerationMethods):
    """Learns to continue text. Called on ids, it gives the logits of each next token.

    Args:
        tokenizer: Train it with `keep_spaces=True` or `characters=True` to keep line ends.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        search_options: Defaults for `generate` and for exports, such as `{"top_p": 0.9}`.
        search_rules: Fields of `SearchRules`, as a checkpoint sets them.
        **arguments: See `TaskArguments`. A `network` maps ids to logits of shape
            `(batch, length, len(tokenizer))`. `max_length`, the context, is 64 by default.
    """

    _default_max_length = 64
    _batch_sizes = (12, 4)
    _needs_labels = False
    _tiny: ClassVar = {"intermediate_dim": 512, "dropout": 0.0}

    def _new_network(self, **settings: Any) -> keras.Model:
        return DecoderOnly(len(self.tokenizer), **settings)

    def _new_probe(self) -> Probe:
        targets = trial_targets(len(self.tokenizer), self._rules(), start_id=None)
        return Probe(self.network, targets=targets, max_length=self.max_length)

    def _default_loss(self) -> keras.Loss:
        return TokenCrossentropy()

    def _dataset_of(self, texts: Iterable[Any], labels: Any, **options: Any) -> Windows | Batches:
        if labels is not None:
            raise ValueError(
                "A language model learns from its texts alone, so give no `y`. To learn from one "
                "text to another, use a `Translator`, or conversations."
            )
        return self.dataset(texts, **options)

    @counting_unspelled()
    def dataset(
        self,
        texts: Iterable[Any],
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        steps: int | None = None,
        length: int | None = None,
        seed: int | None = None,
    ) -> Windows | Batches:
        """Batches of `(ids, next_ids)`: windows of the texts, in random order.

        Conversations give `(ids, next_ids, weights)`, in which only the assistant's replies count.

        Args:
            texts: Documents of any length, which are joined, each followed by the end token. One
                that is a `TextFile` is not held in memory. Or conversations, each a list of
                messages as for `chat`, or a dictionary of `messages` and `tools`.
            batch_size: Windows or conversations in a batch: 12, or 4 from a checkpoint.
            steps: Batches of windows in an epoch. By default, enough to cover the text once.
            length: Tokens in a window: `max_length`, and at most 256 from a checkpoint.
            batch_tokens: In place of `batch_size`: the most tokens on a side, padding included.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        check_column(texts, needs_order=False)
        size, (first, texts) = self._batch_size(batch_size, batch_tokens), peeked(as_rows(texts))
        if are_conversations(first):
            if steps or length:
                raise ValueError("Conversations are read whole: leave out `steps` and `length`.")
            examples = (
                (ids[:-1], ids[1:], [any(i in r for r in replies) for i in range(1, len(ids))])
                for ids, replies in self._turns(texts)
            )
            padding = (self.tokenizer.filler_id, self.tokenizer.filler_id, 0)
            return Batches(examples, size, seed, padding)
        if length is None:
            length = min(self.max_length, _FINE_TUNING_WINDOW if self.fine_tuning_rate else 2**30)
        if not 0 < length <= self.max_length:
            raise ValueError(f"`length` must be from 1 to {self.max_length}, but is {length}.")
        return Windows(self._documents(texts), length, size, steps, seed)

    def _documents(self, texts: Iterable[Any]) -> Iterator[Iterable[Sequence[int]]]:
        """For each, the runs of its ids, with the end token. A blank string has none."""
        frame = self.tokenizer.frame
        end, done = frame.closing or self.tokenizer.end_ids[:1], 0
        for are_files, group in itertools.groupby(texts, lambda x: isinstance(x, InputFile)):
            for run in in_runs(group, 256):
                if are_files:
                    yield from (self._file_ids(file, end) for file in run)
                else:
                    with counting_from(done):
                        rows = self._encode_whole(run)
                    yield from ([] if frame.is_blank(x) else [frame.unclosed(x), end] for x in rows)
                done += len(run)

    def _file_ids(self, file: InputFile, end: Sequence[int]) -> Iterator[Sequence[int]]:
        frame = self.tokenizer.frame
        yield frame.opening
        for text in file.blocks():
            yield frame.unclosed(self._encode_whole([text])[0])[len(frame.opening) :]
        yield end

    def _first_cache(self) -> NDArray[np.float32] | None:
        """The cache to begin with, if each search hands its own on, as an assistant's does.

        Without that, a SavedModel's stream reads its whole text again for every few tokens.
        """
        if FIXED_SHAPES or not self.tokenizer.chat_template:
            return None
        stack: NDArray[np.float32] | None = empty_stack(self._decoder())
        return stack

    def token_rules(self) -> TokenRules:
        """Its `search_rules`, as the host's loop and a step file's manifest have them."""
        rules = self._rules()._asdict()
        return TokenRules(**{name: rules[name] for name in TokenRules._fields})

    def host_decoder(self) -> Decoder:
        network, rules = self._probed().decoder, self.token_rules()
        return KerasDecoder(network, self._compiled, self.tokenizer, self.max_length, rules)

    def _padded_length(self, length: int) -> int:
        return padded_length(length)

    def infer(
        self, ids: Tensor, options: SearchOptions, cache: Tensor | None = None
    ) -> dict[str, Tensor]:
        known = None if cache is None else ops.cast(cache, self.network.compute_dtype)
        sequences, scores, last = generate(
            self._decoder(), self.tokenizer, self._rules(), ids, options, self.max_length, known
        )
        outputs = {"sequences": sequences, "scores": scores}
        if cache is not None:
            parts = ops.concatenate([x[:1] for x in keras.tree.flatten(last)])
            outputs["next_cache"] = ops.cast(parts, "float32")
        return outputs
