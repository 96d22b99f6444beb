"""Guessing the next tokens from the text so far, so that one call can check several.

If the text's last tokens have come before, what followed them then is the guess. The longer that
match, the likelier the guess. How likely is learned as the text grows, at no cost: each token that
is written shows whether a guess would have been right, whether or not one was made.
"""

MAX_GUESSES = 15

# By the length of the match, from 1 up: the chance that the next token repeats too, at first.
_CHANCES = (0.15, 0.45, 0.6, 0.7, 0.75, 0.85, 0.88, 0.92)
_LEARNING_RATE = 0.1


class Guesser:
    """Follows one text.

    Args:
        ids: The text so far.
        least_chance: How likely a token must be, with all before it, to be worth checking.
    """

    def __init__(self, ids: list[int], least_chance: float) -> None:
        self._least_chance, self._chances = least_chance, [0.0, *_CHANCES]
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
        """The tokens that are likely enough, which may be none."""
        count, chance = 0, 1.0
        while self._length and count < MAX_GUESSES:
            chance *= self._chances[min(self._length + count, len(_CHANCES))]
            if chance < self._least_chance:
                break
            count += 1
        period = len(self._text) - self._source
        return [ord(self._text[self._source + i % period]) for i in range(count)]

    def _find_match(self) -> None:
        """The longest ending that has come before, and what follows its latest place."""
        text, self._length, self._source = self._text, 0, 0
        for length in range(1, min(len(_CHANCES), len(text) - 1) + 1):
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                return
            self._length, self._source = length, start + length
