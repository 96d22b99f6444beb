"""Beam search for one prompt, by the rules of `decoding/beam_search.py`."""

from keras_xformer.generation.decoder import Decoder
from keras_xformer.generation.options import IMPOSSIBLE, SearchOptions
from keras_xformer.generation.processors import (
    ban,
    forced_token,
    length_penalty,
    log_sum_exp,
    penalize_repeats,
    ranks_plainly,
)
from keras_xformer.generation.window import window_of
from keras_xformer.lazy_numpy import Floats, np

_MAX_SHORTLISTED = 16  # A shortlist has exact logits for at least so many of a row's best tokens.

Beam = tuple[list[int], float]  # Its new tokens, and their score.


class Beams:
    """A `loop.Search` with a row for each running beam. Its arguments are `TokenSequence`'s."""

    def __init__(self, decoder: Decoder, prompt: list[int], options: SearchOptions) -> None:
        self.decoder, self.prompt, self.options = decoder, prompt, options
        # Each beam has one more candidate than there are end tokens, so that enough go on.
        self._candidates = (1 + len(decoder.tokenizer.end_ids)) * options.num_beams
        is_narrow = self._candidates <= _MAX_SHORTLISTED
        self.needs_exact_logits = not (is_narrow and ranks_plainly(options))
        self._running: list[Beam] = [([], 0.0)]
        self._finished: list[Beam] = []

    @property
    def texts(self) -> list[list[int]]:
        return [window_of(self.prompt + new, self.decoder.context) for new, _ in self._running]

    def guess(self) -> list[int]:
        return []

    def choose(self, logits: Floats) -> list[int]:
        options, width = self.options, self.options.num_beams
        length = len(self._running[0][0]) + 1
        penalty = length_penalty(length, options)
        running, origins = list[Beam](), []
        for rank, (origin, token, total) in enumerate(self._best_extensions(logits)):
            tokens = [*self._running[origin][0], token]
            if token in self.decoder.tokenizer.end_ids or length >= options.max_new_tokens:
                if rank < width:
                    self._finished.append((tokens, total / penalty))
            elif len(running) < width:
                running.append((tokens, total))
                origins.append(origin)
        self._finished = sorted(self._finished, key=lambda beam: -beam[1])[:width]
        self._running = running
        return origins if running and self._can_improve(running[0][1], penalty) else []

    def results(self) -> list[Beam]:
        """The best `num_return_sequences`, filled up with impossible ones if too few were found."""
        count = self.options.num_return_sequences
        return [*self._finished, *[([], IMPOSSIBLE)] * count][:count]

    def _best_extensions(self, logits: Floats) -> list[tuple[int, int, float]]:
        """Best first, each with its beam, its token and its total log-probability."""
        rows = zip(logits, self._running, strict=True)
        totals = np.concatenate([self._scores(row, new) + total for row, (new, total) in rows])
        count = min(self._candidates, len(totals))
        least = max(np.partition(totals, -count)[-count], IMPOSSIBLE / 2)
        (leaders,) = np.nonzero(totals >= least)
        best = leaders[np.argsort(-totals[leaders], kind="stable")][:count]
        size = logits.shape[1]
        return [(index // size, index % size, float(totals[index])) for index in best.tolist()]

    def _scores(self, logits: Floats, new: list[int]) -> Floats:
        """As in transformers, a beam's repeats are penalised after the softmax."""
        options, decoder, ids = self.options, self.decoder, self.prompt + new
        if (forced := forced_token(len(new), options, decoder)) is not None:
            return np.where(np.arange(len(logits)) == forced, 0, -np.inf).astype(np.float32)
        scores: Floats = logits - np.float32(log_sum_exp(logits))
        penalize_repeats(scores, ids, options.repetition_penalty)
        ban(scores, ids, len(new), options, decoder)
        if decoder.rules.renormalize and scores.max() > -np.inf:
            scores -= log_sum_exp(scores)
        return scores

    def _can_improve(self, best_total: float, penalty: float) -> bool:
        """Whether the best running beam could still displace a finished one."""
        options, early_stopping = self.options, self.decoder.rules.early_stopping
        if len(self._finished) < options.num_beams:
            return True
        if early_stopping == "never":
            penalty = max(penalty, length_penalty(options.max_new_tokens, options))
        elif early_stopping:
            return False
        return best_total / penalty > self._finished[-1][1]
