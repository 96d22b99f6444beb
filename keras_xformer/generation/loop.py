"""The loop: one call of the model, and then each search chooses its next tokens."""

from collections.abc import Sequence
from typing import Protocol

from keras_xformer.generation.beams import Beams
from keras_xformer.generation.cache import KeyValueCache
from keras_xformer.generation.decoder import PREFILL_TOKENS, Decoder, next_logits
from keras_xformer.generation.options import SearchOptions
from keras_xformer.generation.processors import log_sum_exp
from keras_xformer.generation.sequences import TokenSequence, options_of_samples
from keras_xformer.lazy_numpy import Floats


class Search(Protocol):
    """What writes after one prompt: a `TokenSequence`, or `Beams`."""

    needs_exact_logits: bool

    @property
    def texts(self) -> list[list[int]]:
        """For each of its rows, the tokens that the model reads."""

    def guess(self) -> list[int]:
        """The tokens that will probably come next, if it has one row."""

    def choose(self, logits: Floats) -> list[int]:
        """Add a token to each row. Returns the rows that its new ones go on from, or none."""


def step(decoder: Decoder, searches: Sequence[Search], cache: KeyValueCache) -> list[list[int]]:
    """Give each search a token or more. Returns the rows of the cache that each goes on from."""
    by_search = [search.texts for search in searches]
    texts = [text for own in by_search for text in own]
    exact = any(search.needs_exact_logits for search in searches)
    if len(texts) == 1 and (guess := searches[0].guess()[: decoder.context - len(texts[0])]):
        return [_check_guess(decoder, searches[0], guess, cache)]
    logits = next_logits(decoder, texts, cache, exact=exact)[:, 0]
    origins, start = [], 0
    for search, own in zip(searches, by_search, strict=True):
        origins.append([start + row for row in search.choose(logits[start : start + len(own)])])
        start += len(own)
    return origins


def _check_guess(
    decoder: Decoder, search: Search, guess: list[int], cache: KeyValueCache
) -> list[int]:
    """Each token is chosen just as without a guess. While they agree, the next logits hold too."""
    (text,) = search.texts
    guessed = text + guess
    (logits,) = next_logits(decoder, [guessed], cache, len(guess) + 1, search.needs_exact_logits)
    for count in range(len(guess) + 1):
        origins = search.choose(logits[count : count + 1])
        if not origins or search.texts != [guessed[: len(text) + count + 1]]:
            break
    cache.truncate(0, len(text) + count)
    return origins


def run(decoder: Decoder, searches: Sequence[Search]) -> None:
    """Write all to their ends, in one batch. Each must have one row at first."""
    running, cache = list(searches), _cache_for(decoder, searches)
    while running:
        going = list(zip(running, step(decoder, running, cache), strict=True))
        for place in reversed(range(len(going))):
            if not going[place][1]:  # The last takes its place, so that the others' rows stay put.
                going[place] = going[-1]
                going.pop()
        running, rows = [search for search, _ in going], [row for _, own in going for row in own]
        if rows != list(range(len(cache))):
            cache.select(rows)


def _cache_for(decoder: Decoder, searches: Sequence[Search]) -> KeyValueCache:
    """Samples of one prompt share its prefill."""
    places: dict[tuple[int, ...], int] = {}
    rows = [places.setdefault(tuple(search.texts[0]), len(places)) for search in searches]
    cache = decoder.new_cache(len(places))
    if len(places) < len(rows):
        next_logits(decoder, [*map(list, places)], cache, exact=False)
        cache.select(rows)
    return cache


def search_ids(
    decoder: Decoder, prompts: list[list[int]], options: SearchOptions
) -> list[tuple[list[int], float]]:
    """`num_return_sequences` results for each prompt, with scores. An empty prompt's are empty."""
    searches: list[Beams | TokenSequence] = []
    for row, prompt in enumerate(prompts):
        if prompt and options.num_beams > 1:
            searches.append(Beams(decoder, prompt, options))
        else:
            each = options_of_samples(options, row)
            searches += [TokenSequence(decoder, prompt, own, is_scored=True) for own in each]
    run(decoder, [search for search in searches if search.prompt])
    return [result for search in searches for result in search.results()]


def log_probability(decoder: Decoder, text: list[int], start: int) -> float:
    """That of a text's tokens from `start` on. The model must read all but the last at once."""
    cache, total = decoder.new_cache(), 0.0
    cache.reserve(len(text))
    for begin in range(start, len(text), PREFILL_TOKENS):
        targets = text[begin : begin + PREFILL_TOKENS]
        (logits,) = next_logits(decoder, [text[: begin + len(targets) - 1]], cache, len(targets))
        total += sum(float(x[i]) - log_sum_exp(x) for x, i in zip(logits, targets, strict=True))
    return total
