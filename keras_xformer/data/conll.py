"""Entities from a token on each line, as in CoNLL files and in tables made from them."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from keras_xformer._progress import shows_progress
from keras_xformer.data.delimited import are_quoted
from keras_xformer.data.explaining import explain
from keras_xformer.data.formats import Source
from keras_xformer.data.lines import InputFile, Stream, in_runs
from keras_xformer.data.parts import SPLIT_TITLE, Part, count_splits, kept_splits, split_of
from keras_xformer.data.spans import BARE_TAG, OUTSIDE, PHRASE_TAG, TAG, Span, joined_tokens

Example = tuple[str, list[Span]]

TOKEN_NAMES = ("token", "tokens", "word", "words", "form", "text")
_TAG_NAMES = ("ner", "ner_tag", "ner_tags", "entity", "label", "labels", "tag", "tags")
_NUMBERED = r"[ _.-]*(id|idx|index|no|nr|num|number|#)?\.?"
_SENTENCE_TITLE = re.compile(rf"sent(ence)?s?{_NUMBERED}")
_DOCUMENT_TITLE = re.compile(rf"(doc|document|article|file|text|paragraph){_NUMBERED}")
_SAMPLE_LINES = 200


def sheet_lines(source: Source) -> Stream[str]:
    """A spreadsheet's rows as CoNLL lines, with its empty rows as blank lines."""

    def lines() -> Iterator[str]:
        last = 0
        for number, cells in source.rows or ():
            yield from [""] * (number - last - 1)
            yield "\t".join(cell.replace("\t", " ") for cell in cells)
            last = number

    return Stream(lines)


@shows_progress("Reading")
def read_conll(
    file: InputFile, sheet: Source | None, columns: Sequence[str] | None
) -> Stream[Example]:
    """Each sentence of the file's lines, or of a sheet's rows. Each pass reads them again."""
    lines, part = _with_tabs(sheet_lines(sheet) if sheet else file), file.part
    top, header = _find_header(lines)
    rows = Stream(lambda: _rows(lines, top, header))
    plain = Stream(lambda: (cells for _, cells, _ in rows if _is_plain(cells)))
    token, tag = _named_columns(header, columns, part) or _usual_columns(plain, part)
    for number, cells in (sheet.rows if sheet else None) or ():
        if fault := getattr(_at(cells, token), "fault", ""):
            raise ValueError(f"{part}, row {number}, has {fault}.")
    if not any(_at(cells, token) for _, cells, _ in rows):
        raise ValueError(f"{part} has no tokens in column {token + 1}.")
    widths = Counter(map(len, plain))
    tabbed = sum("\t" in line for line in lines) > widths.total() / 2
    bare = _bare_tags(plain, tag)
    others = {index: name for index, name in enumerate(header) if index not in (token, tag)}
    counters = _counters(others, plain)
    explain(
        f"Read {part} as CoNLL: the token from column {token + 1}, the tag from column {tag + 1}."
    )

    def marked() -> Iterator[list[str] | None]:
        """The tokens' rows, with None between sentences."""
        current = dict.fromkeys(counters, "")  # A counter may be filled only at a sentence's start.
        for number, cells, line in rows:
            tagged = len(cells) > max(token, tag) and (
                TAG.fullmatch(cells[tag]) or cells[tag] in bare
            )
            if not cells:
                if not counters:
                    yield None
            elif cells[0].startswith("-DOCSTART-"):
                yield None
            elif cells[0].startswith("#") and not (
                token == 0 and len(cells) in widths and ("\t" in line if tabbed else tagged)
            ):
                continue  # A comment: it is not laid out as the tokens are.
            elif tagged:
                for index in counters:
                    if _at(cells, index) not in ("", current[index]):
                        current[index] = cells[index]
                        yield None
                yield cells
            else:
                raise ValueError(
                    f"{part}, line {number}, has no tag such as O or B-PER in column {tag + 1}, "
                    f"but is {cells!r:.80}. A token cannot hold a tab or a line break."
                )

    def every_sentence() -> Iterator[list[list[str]]]:
        groups = itertools.groupby(marked(), bool)
        return ([cells for cells in group if cells] for is_filled, group in groups if is_filled)

    sentences = _in_split(Stream(every_sentence), others, part)
    return Stream(
        lambda: (joined_tokens([x[token] for x in s], [x[tag] for x in s]) for s in sentences)
    )


def _rows(
    lines: Iterable[str], top: int, header: list[str]
) -> Iterator[tuple[int, list[str], str]]:
    """Each line below the header, with its number and cells. Joined files repeat the header."""
    for number, line in itertools.islice(enumerate(lines, 1), top, None):
        cells = _cells(line)
        is_header = bool(header) and [cell.lower() for cell in cells] == header
        yield number, ["-DOCSTART-"] if is_header else cells, line


def _at(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _counters(titles: dict[int, str], rows: Stream[list[str]]) -> list[int]:
    """The column that numbers the sentences, if any does, and those that number the documents."""
    named = (index for index, title in titles.items() if _SENTENCE_TITLE.fullmatch(title))
    found = [index for index in named if any(_at(cells, index) for cells in rows)]
    documents = [index for index, title in titles.items() if _DOCUMENT_TITLE.fullmatch(title)]
    return found + documents if found else []


def _in_split(
    sentences: Stream[list[list[str]]], titles: dict[int, str], part: Part
) -> Stream[list[list[str]]]:
    index = next((i for i, title in titles.items() if SPLIT_TITLE.fullmatch(title)), -1)
    counts = None
    if index >= 0:
        counts = count_splits(titles[index], ((_at(x[0], index), 1) for x in sentences))
    if not (kept := kept_splits(part, counts)):
        return sentences
    return Stream(lambda: (x for x in sentences if split_of(_at(x[0], index)) in kept))


def has_tags(lines: Iterable[str]) -> bool:
    """Whether most of the first lines have a tag such as O or B-PER."""
    sample = itertools.islice(lines, _SAMPLE_LINES)
    rows = [cells for cells in map(_cells, sample) if _is_plain(cells)]
    return 2 * sum(any(map(TAG.fullmatch, cells)) for cells in rows) >= max(len(rows), 1)


def _bare_tags(rows: Iterable[list[str]], column: int) -> set[str]:
    """Tags with no prefix, such as LOC, in a column that has O and no tag with one."""
    values = set()
    for cells in rows:
        if (value := _at(cells, column)) != OUTSIDE and TAG.fullmatch(value):
            return set()
        values.add(value)
    return {*filter(BARE_TAG.fullmatch, values - {OUTSIDE})} if OUTSIDE in values else set()


def _cells(line: str) -> list[str]:
    line = line.rstrip(" \t")
    if "\t" in line:
        cells = line.split("\t")
        return [cell.strip(" ") for cell in cells] if " " in line else cells
    return [cell for cell in line.split(" ") if cell]


def _is_plain(cells: list[str]) -> bool:
    """Whether the line is surely a token's."""
    return bool(cells) and not cells[0].startswith(("#", "-DOCSTART-"))


def _with_tabs(lines: Iterable[str]) -> Iterable[str]:
    """A spreadsheet's rows, which have quotes, or commas or semicolons, as plain CoNLL lines."""

    def split(line: str, separator: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"), [])

    def parsed(separator: str) -> Stream[str]:
        return Stream(lambda: ("\t".join(split(line, separator)) for line in lines))

    def tagged(rows: Iterable[list[str]]) -> int:
        return sum(len(x) > 1 and any(TAG.fullmatch(cell.strip()) for cell in x) for x in rows)

    sample = [line for line in itertools.islice(lines, _SAMPLE_LINES) if _is_plain(_cells(line))]
    cells = Stream(lambda: (cell for line in lines for cell in line.split("\t") if cell))
    marked = Stream(lambda: (cell for cell in cells if '"' in cell))
    with contextlib.suppress(csv.Error):
        if any(marked) and any("\t" in line for line in lines) and are_quoted(cells, marked):
            candidates = [parsed("\t")]
        else:
            # "Paris, B-LOC" has a tag either way. In a file with spaces, few tokens end in a comma.
            least = max(tagged(map(_cells, sample)), 1)
            fitting = (x for x in ";," if tagged(split(line, x) for line in sample) >= least)
            candidates = [*map(parsed, fitting)]
        if candidates and sum(1 for _ in candidates[0]):  # Every line must parse.
            return candidates[0]
    return lines


def _find_header(lines: Iterable[str]) -> tuple[int, list[str]]:
    """The number and the names of the last line above any tag that names the tokens' column."""
    found: tuple[int, list[str]] = (0, [])
    for number, line in enumerate(itertools.islice(lines, _SAMPLE_LINES), 1):
        if line.startswith("#"):
            continue
        if any(map(TAG.fullmatch, cells := _cells(line))):
            break
        if len(cells) > 1 and {*TOKEN_NAMES} & {*(names := [cell.lower() for cell in cells])}:
            found = (number, names)
    return found


def _named_columns(
    header: list[str], columns: Sequence[str] | None, path: object
) -> tuple[int, int] | None:
    """Those of the token and the tag, if the caller or the header says which."""
    if columns is None:
        token, tag = (
            [header.index(x) for x in y if x in header] for y in (TOKEN_NAMES, _TAG_NAMES)
        )
        return (token[0], tag[0]) if token and tag else None
    names = [str(column).strip().lower() for column in columns]
    places = [header.index(x) if x in header else int(x) - 1 if x.isdigit() else -1 for x in names]
    if len(places) != 2 or min(places) < 0:
        raise ValueError(
            f"`columns` must be two numbers from 1, or two names in the header of {path}, but is "
            f"{columns!r}."
        )
    return places[0], places[1]


def _usual_columns(rows: Iterable[list[str]], path: object) -> tuple[int, int]:
    count = numbered = 0
    tags, marked, phrases = Counter[int](), Counter[int](), set()
    for run in in_runs(rows):
        count += len(run)
        numbered += sum(row[0].isdigit() or not row[0] for row in run)
        cells = Counter(itertools.chain.from_iterable(enumerate(row[1:], 1) for row in run))
        for (index, cell), times in cells.items():
            tags[index] += times if TAG.fullmatch(cell) else 0
            marked[index] += times if cell.upper() != OUTSIDE else 0
            if PHRASE_TAG.fullmatch(cell):
                phrases.add(index)
    candidates = [index for index, found in tags.items() if 2 * found >= count]
    if not candidates and (last := max(tags, default=0)) and _bare_tags(rows, last):
        candidates = [last]  # Few of a short file's bare tags may be O.
    if not candidates:
        raise ValueError(f"{path} has no column of tags such as O and B-PER.")
    # Other columns of tags hold phrases, as in CoNLL-2003, or the few nested entities.
    tag = max(candidates, key=lambda index: (index not in phrases, marked[index], index))
    return int(2 * numbered > count and tag > 1), tag
