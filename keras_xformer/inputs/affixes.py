"""Where an entity begins and ends inside a word, as in "서울에서" ("in Seoul") or "Helsingissä".

A tagger labels whole words. From its examples it also learns rules, such as "a word that ends in
에서 loses 2 characters", with which it trims an entity's first and last word. The rule with the
longest match wins, so the rules hold the exceptions too.

Every export holds the rules, and entities are often private. So a rule is learned only for an affix
that several longer words share, and never for one word.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

MAX_CONTEXT = 32  # The most characters that a rule looks at.
_MIN_WORDS = 2  # That must share a rule's affix, and show its cut. One may be a slip.
WORD_EDGE = " "  # Stands beyond the far end of a word, in format 3's rules for a whole word.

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


def learn_affixes(
    seen: Mapping[str, Cuts], earlier: Affixes, vocabulary: Collection[str]
) -> dict[str, dict[str, int]]:
    """The `earlier` rules, amended so that the words seen get the cut that each had most often.

    `vocabulary` holds all words of the texts, in entities or not.
    """
    learned = {x: _learn_side(seen[x], x, earlier.get(x, {}), vocabulary) for x in SIDES}
    return {side: rules for side, rules in learned.items() if rules}


def _learn_side(
    seen: Cuts, side: str, earlier: Mapping[str, int], vocabulary: Collection[str]
) -> dict[str, int]:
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
        shared = _shared_affixes(vocabulary, side, length)
        for key, words in groups.items():
            current = rules.get(key, inherited[words[0]])
            # A rule must see all that it cuts, and so a longer affix has no vote yet.
            votes = Counter(wanted[word] for word in words if wanted[word] <= length)
            for cut, count in votes.most_common(1):
                is_allowed = key in rules or (key in shared and (count >= _MIN_WORDS or not cut))
                if count > votes[current] and is_allowed:
                    rules[key] = current = cut
            inherited.update(dict.fromkeys(words, current))
    return rules


def _shared_affixes(vocabulary: Collection[str], side: str, length: int) -> set[str]:
    """Those of this length that several longer words have. Letter case makes no word another."""
    part = slice(length) if side == "prefixes" else slice(-length, None)
    holders = {(word[part], word.casefold()) for word in vocabulary if len(word) > length}
    counts = Counter(affix for affix, _ in holders)
    return {affix for affix, count in counts.items() if count >= _MIN_WORDS}


def _keys(word: str, side: str) -> list[str]:
    """The word's beginnings or endings, shortest first."""
    lengths = range(1, min(len(word) + 1, MAX_CONTEXT) + 1)
    if side == "prefixes":
        return [(word + WORD_EDGE)[:length] for length in lengths]
    return [(WORD_EDGE + word)[-length:] for length in lengths]
