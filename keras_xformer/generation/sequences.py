"""One sequence of tokens, written greedily or by sampling."""

from keras_xformer.generation.decoder import Decoder
from keras_xformer.generation.options import SearchOptions
from keras_xformer.generation.processors import (
    ban,
    forced_token,
    length_penalty,
    log_sum_exp,
    penalize_repeats,
    ranks_plainly,
)
from keras_xformer.generation.replies import FinishReason
from keras_xformer.generation.sampling import sample
from keras_xformer.generation.speculation import Guesser
from keras_xformer.generation.window import window_of
from keras_xformer.lazy_numpy import Array, Floats, np


class TokenSequence:
    """A `loop.Search` of one row.

    Args:
        decoder: The model.
        prompt: If it holds no token, the sequence is finished from the start.
        options: With `max_new_tokens` set. `first_row` numbers its noise.
        allowed: For each token, whether it may be chosen.
        is_scored: Whether `results` will be asked for, which costs a softmax in each step.
    """

    def __init__(
        self,
        decoder: Decoder,
        prompt: list[int],
        options: SearchOptions,
        allowed: Array | None = None,
        is_scored: bool = False,
    ) -> None:
        self.decoder, self.prompt, self.options = decoder, prompt, options
        self.new: list[int] = []
        self.finish_reason: FinishReason | None = None if prompt else "stop"
        self.needs_exact_logits = allowed is not None or not ranks_plainly(options)
        self._ids, self._allowed, self._is_scored = list(prompt), allowed, is_scored
        self._log_probability = 0.0
        self._guesser: Guesser | None = None

    @property
    def texts(self) -> list[list[int]]:
        return [window_of(self._ids, self.decoder.context)]

    def guess(self) -> list[int]:
        least, room = self.decoder.least_chance, self.options.max_new_tokens - len(self.new) - 1
        if least is None or not self.options.speculate or room < 1 or self.finish_reason:
            return []
        self._guesser = self._guesser or Guesser(self._ids, least)
        return (self._forced_guess() or self._guesser.guess())[:room]

    def choose(self, logits: Floats) -> list[int]:
        if not self.finish_reason:
            self.add(self._next_token(logits[0]))
        return [] if self.finish_reason else [0]

    def add(self, token: int) -> None:
        """Go past a token that was chosen."""
        decoder = self.decoder
        self.new.append(token)
        if decoder.reads_padding or token != decoder.tokenizer.pad_id:
            self._ids.append(token)
        if self._guesser:
            self._guesser.add(token)
        if token in decoder.tokenizer.end_ids:
            self.finish_reason = "stop"
        elif len(self.new) >= self.options.max_new_tokens:
            self.finish_reason = "length"

    def results(self) -> list[tuple[list[int], float]]:
        """Its tokens, with any end token, and its score."""
        return [(self.new, self._log_probability / length_penalty(len(self.new), self.options))]

    def _forced_guess(self) -> list[int]:
        """The next tokens, as far as a constraint leaves little choice."""
        return []

    def _next_token(self, logits: Floats) -> int:
        forced = forced_token(len(self.new), self.options, self.decoder)
        return self._chosen(logits.copy(), self._allowed) if forced is None else forced

    def _chosen(self, logits: Floats, allowed: Array | None) -> int:
        """It changes `logits`."""
        options, decoder = self.options, self.decoder
        penalize_repeats(logits, self._ids, options.repetition_penalty)
        normalizer = log_sum_exp(logits) if self._is_scored else 0.0
        ban(logits, self._ids, len(self.new), options, decoder)
        if allowed is not None:
            logits[~allowed] = -np.inf
        token = int(logits.argmax())
        if logits[token] == -np.inf:
            raise ValueError(
                "No token can come next: `min_new_tokens` or `no_repeat_ngram_size` has ruled out "
                "every token that is allowed here."
            )
        if options.do_sample:
            token = sample(logits, len(self._ids) - 1, options)
        if self._is_scored and decoder.rules.renormalize:
            normalizer = log_sum_exp(logits)
        self._log_probability += float(logits[token]) - normalizer
        return token


def options_of_samples(options: SearchOptions, row: int) -> list[SearchOptions]:
    """For each of the `num_return_sequences` of a call's prompt `row`, with its own noise."""
    count = options.num_return_sequences
    first = (options.first_row + row) * count
    return [options._replace(num_return_sequences=1, first_row=first + i) for i in range(count)]
