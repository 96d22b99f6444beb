"""One sentence on its way through a model, with its tags, its kept spans and its line breaks.

The model reads a short stand-in for each kept span, and no tags. Afterwards each tag goes around
the words that match the translation of its own words. If the model loses a stand-in, or no words
match, the sentence is translated in parts. Those hold nothing that could be lost.
"""

import bisect
import difflib
import itertools
import re
from collections.abc import Iterator, Mapping

from keras_xformer._turns import take_turn
from keras_xformer.documents.units import Kind, Unit, line_break, source_of, text_of
from keras_xformer.inputs.subwords import word_spans

TAGS = (Kind.OPEN, Kind.CLOSE)
SPANS = (Kind.KEPT, Kind.SYMBOL)
STAND_IN = "X"  # With a number. Models copy it, as they do a product's name.

_LEAST_SIMILARITY = 0.7
_SPACES = re.compile("[ \x00-\x1f\x7f-\x9f\u2028\u2029\ufeff]+")
_LEADING_PUNCTUATION = frozenset(".,;:!?)。，、")
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_BEFORE_WORD = " ([\"'“‘„«»"
_AFTER_URL = re.compile(r"[^\w/#&=%~+@$-]*(\s|$)|[^\x00-\x7f]")


class Written(str):
    """A model's text, which has yet to be escaped."""


Output = list[Unit | Written]
Translations = Mapping[str, str | None]  # None for a text that came back as it was.


class Phrase:
    """A sentence, or a part of one. It is finished when it has an `output`, or else `parts`."""

    def __init__(self, units: list[Unit]) -> None:
        take_turn()
        start, end = _core(units)
        self.before, self.units, self.after = units[:start], units[start:end], units[end:]
        self.text = one_line(text_of(self.units))
        self.output: Output | None = None
        self.parts: list[Phrase | Unit] = []
        if not _has_letters(self.units):
            self.output = list(self.units)

    def needs(self) -> list[str]:
        """The texts whose translations `finish` reads."""
        take_turn()
        runs, tags = _split(self.units, TAGS)
        anchors = (runs[i] for i in _anchors(runs, tags))
        return [self.text, *(Phrase(run).text for run in anchors if _has_letters(run))]

    def finish(self, translations: Translations) -> None:
        """Without a way to place everything in the translation, it takes itself apart."""
        take_turn()
        if (translation := translations[self.text]) is None:
            self.output = list(self.units)
            return
        translation = _tidied(translation, self.text)
        self.output = _placed(self.units, translation, translations) if translation else None
        if self.output is None:
            self.take_apart()

    def take_apart(self) -> None:
        """At its tags, or else at its kept spans, or else at its line breaks, or else in halves."""
        for kinds in (TAGS, SPANS, (Kind.BREAK,)):
            runs, between = _split(self.units, kinds)
            if between:
                self.parts = [Phrase(runs[0])]
                for unit, run in zip(between, runs[1:], strict=True):
                    self.parts += [unit, Phrase(run)]
                return
        if spaces := [index for index, unit in enumerate(self.units) if unit.text == " "]:
            middle = spaces[len(spaces) // 2]
            self.parts = [Phrase(self.units[:middle]), Phrase(self.units[middle:])]
        else:
            self.output = list(self.units)

    def keep_all_but_words(self) -> None:
        """Start again, so that each piece of markup keeps its place and the signs next to it."""
        self.output, self.parts = None, []
        for is_text, group in itertools.groupby(self.units, lambda unit: unit.kind is Kind.TEXT):
            run = list(group)
            inside = [index for index, unit in enumerate(run) if is_text and unit.text.isalnum()]
            start, end = (inside[0], inside[-1] + 1) if inside else (0, 0)
            self.parts += [*run[:start], Phrase(run[start:end]), *run[end:]]

    def flattened(self) -> Iterator[Unit | Written]:
        take_turn()
        yield from self.before
        yield from self.output or ()
        for part in self.parts:
            yield from part.flattened() if isinstance(part, Phrase) else [part]
        yield from self.after


def one_line(text: str) -> str:
    """With one space for each run of spaces and control characters, and none at the ends."""
    return _SPACES.sub(" ", text).strip()


def with_stand_ins(units: list[Unit]) -> list[Unit]:
    """Each kept span gets a text that the sentence does not hold. Spans that touch are joined.

    A model would not know a word with a stand-in against it. So there the stand-in has a space.
    """
    text, result = text_of(units), list[Unit]()
    names = (name for n in itertools.count(1) if (name := f"{STAND_IN}{n}") not in text)
    groups = [[*run] for _, run in itertools.groupby(units, lambda unit: unit.kind in SPANS)]
    for before, run, after in zip([[], *groups], groups, [*groups[1:], []], strict=False):
        if run[0].kind not in SPANS:
            result += run
            continue
        is_footnote = run[0].text == " " and before and before[-1].text != " "
        name = " " * bool(is_footnote or _is_word(before[-3:])) + next(names)
        kind = Kind.KEPT if any(unit.kind is Kind.KEPT for unit in run) else Kind.SYMBOL
        result.append(Unit(kind, source_of(run), name + " " * _is_word(after[:3])))
    return result


def _is_word(units: list[Unit]) -> bool:
    """Whether they are three letters, and so more than an ending such as that of `{item}s`."""
    text = text_of(units)
    return len(text) == 3 and text.isalpha() and not _UNSPACED.search(text)


def _core(units: list[Unit]) -> tuple[int, int]:
    """What is at a phrase's ends and is no word stays there, and the model does not see it."""
    inside = [
        index
        for index, unit in enumerate(units)
        if unit.kind is Kind.KEPT or (unit.kind is Kind.TEXT and unit.text != " ")
    ]
    start = next((i for i in inside if units[i].text not in _LEADING_PUNCTUATION), None)
    return (0, 0) if start is None else (start, inside[-1] + 1)


def _has_letters(units: list[Unit]) -> bool:
    return any(unit.kind is Kind.TEXT and unit.text.isalpha() for unit in units)


def _split(units: list[Unit], kinds: tuple[Kind, ...]) -> tuple[list[list[Unit]], list[Unit]]:
    """The runs between the units of these kinds, and those units."""
    runs, between = [list[Unit]()], []
    for unit in units:
        if unit.kind in kinds:
            between.append(unit)
            runs.append([])
        else:
            runs[-1].append(unit)
    return runs, between


def _tidied(translation: str, source: str) -> str:
    """A model ends a heading or a fragment with a full stop, as if it were a sentence."""
    translation = one_line(translation)
    if source[-1].isalnum() and not translation.endswith(".."):
        return translation.removesuffix(".").removesuffix("。").rstrip()
    return translation


def _anchors(runs: list[list[Unit]], tags: list[Unit]) -> list[int]:
    """For each tag, the run whose edge it goes to: the nearest one with text on its inner side."""
    filled = [index for index, run in enumerate(runs) if text_of(run).strip()]
    return [
        filled[bisect.bisect_right(filled, index) - (tag.kind is Kind.CLOSE)]
        for index, tag in enumerate(tags)
    ]


def _placed(units: list[Unit], translation: str, translations: Translations) -> Output | None:
    """The translation with all that is not text in its place, and in its old order."""
    runs, tags = _split(units, TAGS)
    anchors, spans, done = _anchors(runs, tags), {}, 0
    for index in sorted(set(anchors)):
        own = Phrase(runs[index]).text or text_of(runs[index]).strip()
        wanted = _tidied(translations.get(own) or own, own)
        share = len(text_of(itertools.chain(*runs[:index]))) / len(text_of(units))
        if not (span := _best_match(wanted, translation, done, share * len(translation))):
            return None
        spans[index], done = span, span[1]
    cuts = [spans[i][tag.kind is Kind.CLOSE] for i, tag in zip(anchors, tags, strict=True)]
    if cuts != sorted(cuts):
        return None
    output: Output = []
    for index, (start, end) in enumerate(itertools.pairwise([0, *cuts, len(translation)])):
        if (filled := _filled(runs[index], translation[start:end])) is None:
            return None
        output += [*filled, *tags[index : index + 1]]
    return output


def _best_match(wanted: str, text: str, after: int, expected: float) -> tuple[int, int] | None:
    """The words of `text` that are most like `wanted`. Of equals, the nearest to `expected`."""
    words = [span for span in word_spans(text) if span[0] >= after]
    count, found = len(word_spans(wanted)), []
    matcher = difflib.SequenceMatcher(None, "", wanted.casefold(), autojunk=False)
    least = _LEAST_SIMILARITY
    for size in (count, count + 1, count - 1):
        for (start, _), (_, end) in zip(words, words[size - 1 :] if size > 0 else (), strict=False):
            matcher.set_seq1(text[start:end].casefold())
            if matcher.quick_ratio() >= least and (ratio := matcher.ratio()) >= least:
                found.append((least := ratio, -abs(start - expected), (start, end)))
    return max(found)[2] if found else None


def _filled(run: list[Unit], text: str) -> Output | None:
    """The translation of a run without tags, with the run's kept spans and line breaks."""
    places: list[tuple[int, int, Unit]] = []
    source = text_of(run)
    for unit in (x for x in run if x.kind in SPANS):
        pattern = re.compile(re.sub(r"\d\b", r"\g<0>(?!\\d)", unit.text).replace(" ", " ?"))
        found, original = list(pattern.finditer(text)), pattern.search(source)
        if len(found) != 1 or not original or _is_glued(found[0], original, unit):
            return None
        places.append((*found[0].span(), unit))
    if places != sorted(places, key=lambda place: place[0]):
        return None
    if (breaks := _breaks(run, text, places)) is None:
        return None
    output: Output = []
    done = 0
    for start, end, unit in sorted(places + breaks, key=lambda place: place[:2]):
        output += [Written(text[done:start]), unit]
        done = end
    return [*output, Written(text[done:])]


def _is_glued(found: re.Match[str], original: re.Match[str], unit: Unit) -> bool:
    """Whether the model has put something against a stand-in that would become part of its span."""

    def neighbours(match: re.Match[str]) -> Iterator[bool]:
        text, (start, end) = match.string, match.span()
        before = "" if unit.text.startswith(" ") else text[:start][-1:]
        after = "" if unit.text.endswith(" ") else text[end:][:1]
        for character in (before, after):
            yield character.isalnum() and not _UNSPACED.match(character)
        is_address = any(mark in unit.source for mark in ("://", "www.", "@"))
        yield is_address and not _AFTER_URL.match(text, end)
        yield unit.source.startswith(".") and text[:start][-1:] not in _BEFORE_WORD

    return any(
        now and not then for now, then in zip(*map(neighbours, (found, original)), strict=True)
    )


def _breaks(
    run: list[Unit], text: str, spans: list[tuple[int, int, Unit]]
) -> list[tuple[int, int, Unit]] | None:
    """Each line break takes the space that is as far into the text as it was into the run."""
    ends = itertools.accumulate(len(unit.text) for unit in run)
    wanted = [(end, unit) for end, unit in zip(ends, run, strict=True) if unit.kind is Kind.BREAK]
    if not wanted:
        return []
    gaps = [
        x.span() for x in re.finditer(f" |(?<={_UNSPACED.pattern})(?={_UNSPACED.pattern})", text)
    ]
    taken = {index for start, end, _ in spans for index in range(start, end)}
    gaps = [gap for gap in gaps if gap[0] not in taken]
    if len(gaps) < len(wanted):
        return None
    scale, places, first = len(text) / len(text_of(run)), [], 0
    for index, (end, unit) in enumerate(wanted):
        free = range(first, len(gaps) - (len(wanted) - index - 1))
        chosen = min(free, key=lambda i: abs(gaps[i][1] - end * scale))
        places.append((*gaps[chosen], line_break(unit.source)))
        first = chosen + 1
    return places
