"""Characters that a vocabulary cannot spell, and reads as unknown."""

import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from keras_xformer._context import set_to
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.tokenizer import Tokenizer

_SHOWN = 12

_log = logging.getLogger(__name__)


def reads_as_blank(tokenizer: Tokenizer, text: str, ids: list[int]) -> bool:
    """Whether a model finds nothing to read in a text that has these ids.

    That is so if it is blank, if it has no tokens, or if all but its punctuation is unknown.
    """
    if is_blank(text) or tokenizer.frame.is_blank(ids):
        return True
    if tokenizer.unknown_id not in ids:
        return False
    return not any(is_word_token(tokenizer, token) for token in set(ids))


def is_word_token(tokenizer: Tokenizer, token: int) -> bool:
    """Whether it spells a letter or a digit of a text."""
    if token in (tokenizer.unknown_id, *tokenizer.frame.opening, *tokenizer.frame.closing):
        return False
    return any(map(str.isalnum, tokenizer.piece(token)))


@dataclasses.dataclass
class Unspelled:
    """How many texts have such characters, and how many have each."""

    texts: int = 0
    characters: Counter[str] = dataclasses.field(default_factory=Counter)

    def add(self, tokenizer: Tokenizer, texts: Sequence[str], rows: Sequence[list[int]]) -> None:
        """Count among texts whose ids are `rows`."""
        unknown = tokenizer.unknown_id
        affected = [set(text) for text, ids in zip(texts, rows, strict=True) if unknown in ids]
        suspects = sorted(set().union(*affected))
        spellings = zip(suspects, tokenizer.encode_batch(suspects), strict=True)
        lacking = {character for character, ids in spellings if unknown in ids}
        for characters in filter(None, (own & lacking for own in affected)):
            self.texts += 1
            self.characters.update(sorted(characters))

    def report(self) -> None:
        if self.texts:
            shown = ", ".join(repr(x) for x, _ in self.characters.most_common(_SHOWN))
            more = (
                f" and {len(self.characters) - _SHOWN:,} more"
                if len(self.characters) > _SHOWN
                else ""
            )
            _log.warning(
                f"Texts with characters that the vocabulary lacks, and so loses: {self.texts:,}. "
                f"It lacks {shown}{more}."
            )


_current: ContextVar[Unspelled | None] = ContextVar("unspelled", default=None)


@contextlib.contextmanager
def counting_unspelled(report: bool = True) -> Iterator[None]:
    """Inside, all calls of `note_unspelled` add up to one notice at the end, or to none."""
    with set_to(_current, tally := Unspelled()):
        yield
    if report:
        tally.report()


def note_unspelled(
    tokenizer: Tokenizer, texts: Sequence[str], rows: Sequence[list[int]], told: set[str]
) -> None:
    """Add to the open count. Without one, give a notice if a character is not yet in `told`."""
    counting = _current.get()
    (tally := counting or Unspelled()).add(tokenizer, texts, rows)
    if not counting and tally.characters.keys() - told:
        told.update(tally.characters)
        tally.report()
