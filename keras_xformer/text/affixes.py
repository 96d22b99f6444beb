"""Where an entity begins and ends inside a word, as in "서울에서" ("in Seoul") or "Helsingissä".

A tagger labels whole words. From its examples it also learns rules, such as "a word that ends in
에서 loses 2 characters", with which it trims an entity's first and last word. The rule with the
longest match wins, so the rules hold the exceptions too.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

MAX_CONTEXT = 32  # The most characters that a rule looks at.
_MIN_WORDS = 2  # That must show a cut before it carries over to others. One may be a slip.
WORD_EDGE = " "  # Stands beyond the far end of a word, so that a rule can be for a whole word.

# Under "prefixes" and "suffixes": from how a word begins or ends to the characters cut off there.
Affixes = Mapping[str, Mapping[str, int]]
SIDES = ("prefixes", "suffixes")

Cuts = Counter[tuple[str, int]]  # How often each word was seen with so many characters cut off.


def cut_of(word: str, side: str, affixes: Affixes) -> int:
    """How many characters the word loses on this side. It never loses all."""
    rules = affixes.get(side, {})
    cut = next((rules[key] for key in reversed(_keys(word, side)) if key in rules), 0)
    return cut if cut < len(word) else 0


def trimmed(
    text: str, first: tuple[int, int], last: tuple[int, int], affixes: Affixes
) -> tuple[int, int]:
    """The span of an entity whose first and last words have these spans."""
    if not affixes:
        return first[0], last[1]
    start = first[0] + cut_of(text[slice(*first)], "prefixes", affixes)
    end = last[1] - cut_of(text[slice(*last)], "suffixes", affixes)
    return (start, end) if start < end else (first[0], last[1])


def learn_affixes(seen: Mapping[str, Cuts], earlier: Affixes) -> dict[str, dict[str, int]]:
    """The `earlier` rules, amended so that each word seen gets the cut that it had most often."""
    learned = {side: _learn_side(seen[side], side, earlier.get(side, {})) for side in SIDES}
    return {side: rules for side, rules in learned.items() if rules}


def _learn_side(seen: Cuts, side: str, earlier: Mapping[str, int]) -> dict[str, int]:
    """From short keys to long ones, add a rule wherever most words disagree with a shorter one."""
    rules = dict(earlier)
    if not (rules or any(cut for _, cut in seen)):
        return rules
    wanted = {word: cut for (word, cut), _ in reversed(seen.most_common())}
    keys = {word: _keys(word, side) for word in wanted}
    inherited = dict.fromkeys(wanted, 0)
    for length in range(1, MAX_CONTEXT + 1):
        groups = defaultdict(list)
        for word, own in keys.items():
            if len(own) >= length:
                groups[own[length - 1]].append(word)
        for key, words in groups.items():
            current = rules.get(key, inherited[words[0]])
            # A rule must see all that it cuts, and so a longer affix has no vote yet.
            votes = Counter(wanted[word] for word in words if wanted[word] <= length)
            for cut, count in votes.most_common(1):
                is_whole_word = len(keys[words[0]]) == length
                if count > votes[current] and (count >= _MIN_WORDS or is_whole_word or not cut):
                    rules[key] = current = cut
            inherited.update(dict.fromkeys(words, current))
    return rules


def _keys(word: str, side: str) -> list[str]:
    """The word's beginnings or endings, shortest first."""
    lengths = range(1, min(len(word) + 1, MAX_CONTEXT) + 1)
    if side == "prefixes":
        return [(word + WORD_EDGE)[:length] for length in lengths]
    return [(WORD_EDGE + word)[-length:] for length in lengths]
