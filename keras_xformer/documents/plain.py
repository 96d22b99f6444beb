"""Plain text. Only the layout says whether a sentence runs on into the next line."""

import itertools
import re

from keras_xformer.documents.units import (
    Document,
    Passage,
    Unit,
    characters,
    line_break,
    lines_with_ends,
    wall,
)

_MARGIN = re.compile(r"[\s>]*(?P<item>(?:[-*+•–]|#+|\(?\d{1,3}[.)]|\(?[a-z]\))\s+)?")
_COLUMN_GAP = re.compile(r"((?<!\s)\s*\t\s*| {3,})")
_FULL_SHARE = 0.7  # Of its paragraph's width. A shorter line was ended on purpose.
_LEAST_WRAPPING_WIDTH = 40
_SENTENCE_END = tuple('.!?"”。！？')


def read_text(text: str) -> Document:
    return Document([Passage(plain_units(text))])


def plain_units(text: str) -> list[Unit]:
    """Indentation, the marks of lists and the gaps between columns are kept."""
    units = []
    for is_blank, group in itertools.groupby(lines_with_ends(text), lambda x: not x[0].strip()):
        lines = list(group)
        if is_blank:
            units.append(wall("".join(line + end for line, end in lines)))
        else:
            units += _paragraph(lines)
    return units


def _paragraph(lines: list[tuple[str, str]]) -> list[Unit]:
    width = max(len(line.rstrip()) for line, _ in lines)
    is_prose = width >= _LEAST_WRAPPING_WIDTH or lines[-1][0].rstrip().endswith(_SENTENCE_END)
    units, previous, pending = [], "", ""
    for line, end in lines:
        margin = _MARGIN.match(line)
        assert margin
        content = line[margin.end() :].rstrip()
        cells = _COLUMN_GAP.split(content)
        is_full = is_prose and len(previous) >= _FULL_SHARE * width
        goes_on = is_full or previous.endswith(",") or content[:1].islower()
        joins = previous and content and goes_on and not (margin["item"] or cells[1:])
        units.append((line_break if joins else wall)(pending + margin[0]))
        for index, cell in enumerate(cells):
            units += [wall(cell)] if index % 2 else characters(cell)
        previous = line.rstrip() if content and not cells[1:] else ""
        pending = line[margin.end() + len(content) :] + end
    return [*units, wall(pending)]
