"""The mark before the letter that picks a menu's item: `E&xit`, `Pre_ferences` or `~Save`.

A model cannot read a word with a mark in it. So the mark is taken out, and goes back into the
translation.
"""

import re
from collections.abc import Container

_SENTENCE = re.compile(r"\n|[^.]\.$")  # And so no label.
_SHORT_LABEL = re.compile(r"[A-Z][a-z-]*(?: [\w-]+){1,5}(?::|…|\.\.\.)?")
_SHORT_WORDS = frozenset("at by db fd id in io ip is ms no of ok on os to up".split())


def find_key_mark(message: str, open_text: str, words: Container[str]) -> int | None:
    """Its index. `open_text` is the message with NULs for its placeholders and URLs.

    `words` are those of the whole file in lower case, and tell `fol_der` from `file_name`.
    """
    for mark in "&_~":
        places = re.findall("&\\w" if mark == "&" else mark, open_text)
        # With the two halves of its word.
        found = re.search(rf"(?<![^\W_])([^\W_]*){mark}([^\W_]+)", open_text)
        if found and len(places) == 1 and _is_key_mark(found[1], mark, found[2], message, words):
            return found.end(1)
    return None


def _is_key_mark(head: str, mark: str, tail: str, message: str, words: Container[str]) -> bool:
    word = head + tail
    if mark == "&":
        return not (head and word.isupper())  # As in R&D.
    if word.istitle() and word[0].isalpha():
        return True
    if word.isupper():
        return not head and len(word) <= 4  # _OK, but not _POSIX.
    if not (word.isalpha() and word.islower()) or _SENTENCE.search(message):
        return False
    if not head:
        return tail != "id"
    is_cut = word in words or any(len(x) < 3 and x not in _SHORT_WORDS for x in (head, tail))
    return is_cut and bool(_SHORT_LABEL.fullmatch(message))


def with_key_mark(translation: str, open_text: str, key: str) -> str:
    """`key` is the mark and its letter. It goes to that letter, best at the start of a word."""
    mark, letter = key[0], re.escape(key[1])
    for pattern in (rf"\b{letter}", letter, r"[^\W\d_\u0e00-\uffff]"):
        # Before a semicolon, an ampersand could begin an entity.
        if found := re.search(rf"{pattern}(?!\w{{0,32}};)", open_text, re.IGNORECASE):
            return translation[: found.start()] + mark + translation[found.start() :]
    # No key has a Chinese character, so such menus give the letter in brackets.
    label = translation.partition("\t")[0].rstrip(".…:：。 \n")
    return f"{label}({key.upper()}){translation[len(label) :]}"
