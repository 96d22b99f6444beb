"""Guessing the next tokens from the text so far, so that one call can check several.

If the text's last tokens have come before, what followed them then is the guess. The longer that
match, the likelier the guess. How likely is learned as the text grows, at no cost: each token that
is written shows whether a guess would have been right, whether or not one was made.
"""

MAX_GUESSES = 15

# By the length of the match, from 1 up: the chance that the next token repeats too, at first.
_CHANCES = (0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.8, 0.85)
_LEARNING_RATE = 0.15


class Guesser:
    """Follows one text.

    Args:
        ids: The text so far.
        token_cost: What one more token adds to a call's time, as a share.
    """

    def __init__(self, ids: list[int], token_cost: float) -> None:
        self._token_cost, self._chances = token_cost, [0.0, *_CHANCES]
        self._text = "".join(map(chr, ids))  # A string, for the speed of `rfind`.
        self._length = self._source = 0  # The match's, and the place of the token after it.
        self._find_match()

    def add(self, token: int) -> None:
        """Go past a token that was written."""
        is_hit = self._length > 0 and self._text[self._source] == chr(token)
        if self._length:
            self._chances[self._length] += _LEARNING_RATE * (is_hit - self._chances[self._length])
        self._text += chr(token)
        if is_hit:
            self._source, self._length = self._source + 1, min(self._length + 1, len(_CHANCES))
        else:
            self._find_match()

    def guess(self) -> list[int]:
        """As many tokens as give the most expected tokens for the time."""
        count, best_rate = 0, 1.0
        chance = expected = 1.0
        for size in range(1, MAX_GUESSES + 1 if self._length else 0):
            chance *= self._chances[min(self._length + size - 1, len(_CHANCES))]
            expected += chance
            if (rate := expected / (1 + size * self._token_cost)) <= best_rate:
                break
            count, best_rate = size, rate
        period = len(self._text) - self._source
        return [ord(self._text[self._source + i % period]) for i in range(count)]

    def _find_match(self) -> None:
        """The longest ending that has come before, and what follows its latest place."""
        text, self._length, self._source = self._text, 0, 0
        for length in range(1, min(len(_CHANCES), len(text) - 1) + 1):
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                return
            self._length, self._source = length, start + length
