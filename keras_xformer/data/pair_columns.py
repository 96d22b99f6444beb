"""Which of a table's columns are the source, and which the target."""

import re
from collections.abc import Sequence

from keras_xformer.data.columns import Column, choose_pair, profile
from keras_xformer.data.formats import Source
from keras_xformer.data.headers import plain_name
from keras_xformer.data.parts import Part
from keras_xformer.data.table_finding import find_table
from keras_xformer.data.tables import Table, Wanted

ANSWERS = ("answer", "answers", "answer_text")
PLURALS = ("answers", "references", "refs", "summaries", "targets", "translations")

_SOURCES = "source src input text original question source_text input_text prompt"
_DOCUMENTS = "document article dialogue dialog conversation transcript story report body content"
_TARGETS = (
    "target tgt trg output translation reference answer target_text output_text completion "
    "response ref answer_text answers references refs targets translations"
)
_SUMMARIES = "summary highlights tldr synopsis summaries"
_QUESTIONS = ("question", "query")
_CONTEXTS = ("context", "passage", "paragraph", "document", "article", "story", "text")
_TITLES = ("title", "headline")

# A header of two languages names the source and then the target.
_LANGUAGES = frozenset(
    "ar arabic cs czech da danish de deu deutsch el en eng english es español fi finnish fr fra "
    "français french ger german greek hi hindi hu hungarian it ita italian ja japanese ko korean "
    "nl dutch pl polish pt por portuguese ro romanian ru rus russian spa spanish sv swedish tr "
    "turkish uk ukrainian vi vietnamese zh chinese".split()
)

# Columns that are part of an example, and words in the titles of those that are only about it.
_CONTENT = frozenset(
    f"{_SOURCES} {_DOCUMENTS} {_TARGETS} {_SUMMARIES} abstract instruction system contexts".split()
).union(_QUESTIONS, _CONTEXTS, _TITLES) - {"source", "src", "ref"}
_REMARKS = re.compile(
    "note|comment|remark|meta|attribution|licen[cs]e|copyright|author|annotator|translator|reviewer"
    "|url|link|date|time|topic|categor|domain|genre|status|origin$|(^|_)id$|file|kommentar|bemerkung"
)
_NUMBER = re.compile(r"([_.]?\d+|_[a-d])$")
_SHORT = 30  # Characters.


def _numbered(names: str) -> str:
    """With the first of several, as in `reference1`."""
    firsts = (f"{name}{end}" for end in ("0", "_0", "1", "_1", "_a") for name in names.split())
    return " ".join([names, *firsts])


def _two_languages(cells: list[str]) -> list[int]:
    found = [index for index, cell in enumerate(cells) if cell in _LANGUAGES]
    return found if len(found) == len({cells[i] for i in found}) == 2 else []


def _words(title: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", title.lower()))


def _names_target(title: str) -> bool:
    return bool(_words(title) & {*_TARGETS.split(), *_SUMMARIES.split(), "abstract"})


def _names_source(title: str) -> bool:
    is_usual = plain_name(title) in _SOURCES.split()
    return is_usual or bool(_words(title) & {*_DOCUMENTS.split(), "source", "src", "input"})


def _is_title(title: str) -> bool:
    return _names_target(title) or _names_source(title) or plain_name(title) in _TITLES


PAIRS = Wanted(
    "pairs",
    [("source", "target")],
    [
        (f"{_DOCUMENTS} text {_SOURCES} abstract", _numbered(_SUMMARIES)),
        (f"{_DOCUMENTS} text", "abstract"),
        (f"{_SOURCES} query {_DOCUMENTS}", _numbered(_TARGETS)),
    ],
    choose_pair,
    _two_languages,
    _is_title,
)


def pair_table(part: Part, columns: Sequence[str] | None, source: Source) -> tuple[Table, int]:
    """The table, and how many of its chosen columns make the source. The others are targets."""
    if columns is not None and not isinstance(columns, str) and len(columns) > 2:
        table = find_table(part, PAIRS._replace(roles=[["text"] * len(columns)]), columns, source)
        count = _count_sources(table)
    else:
        table, count = find_table(part, PAIRS, columns, source), 1
    if columns is None and table.titles and not table.has_layout:
        if not table.is_named:
            _orient(table)
        sources, targets = _sources(table), _references(table)
        table.chosen, count = sources + targets, len(sources)
        _check_none_dropped(table, count)
    table.settle()
    return table, count


def _count_sources(table: Table) -> int:
    """Of three columns or more that the caller named, those before the targets."""
    titles = [table.title(index) for index in table.chosen]
    if not all(titles):
        raise ValueError(
            f"`columns` must name 2 columns, since {table.path} has no header that tells further "
            "sources from further targets."
        )

    def is_target(title: str) -> bool:
        begins_alike = re.split(r"[\W\d_]", title)[0] == re.split(r"[\W\d_]", titles[-1])[0]
        return begins_alike or (_names_target(title) and _names_target(titles[-1]))

    return next(i for i in range(1, len(titles)) if all(map(is_target, titles[i:])))


def _orient(table: Table) -> None:
    """Put the target last, where only one of the two names is known."""
    first, second = map(table.title, table.chosen)
    if first == "abstract" and second in _TITLES:
        return
    if _names_target(first) and not _names_target(second):
        table.chosen.reverse()
    elif (
        (_names_source(second) and not _names_source(first) and not _names_target(second))
        or (first in _TITLES and second == "abstract")
        or {first, second} <= {*_TARGETS.split()}
        or {first, second} <= {*_SOURCES.split()}
    ) and first not in _CONTEXTS:
        raise ValueError(
            f"{table.path} has {first!r} and {second!r}, and either may be the source. Name the "
            "source's column and then the target's in `columns`."
        )


def _sources(table: Table) -> list[int]:
    """A question comes with its context."""
    source, target = table.chosen
    titles = {index: table.title(index) for index in range(table.width) if index != target}
    questions = [index for index, title in titles.items() if title in _QUESTIONS]
    contexts = [index for index, title in titles.items() if title in _CONTEXTS]
    is_asked = len(questions) == len(contexts) == 1 and source in questions + contexts
    return questions + contexts if is_asked else [source]


def _references(table: Table) -> list[int]:
    """The target's column, and those with the same name but for a number."""

    def stem(title: str) -> str:
        return _NUMBER.sub("", plain_name(title))

    source, target = map(stem, table.chosen_titles())
    if not _names_target(target) or source == target:
        return [table.chosen[1]]
    return [index for index, title in enumerate(table.titles) if stem(title) == target]


def _check_none_dropped(table: Table, count: int) -> None:
    def is_content(column: Column) -> bool:
        title = plain_name(table.title(column.index))
        if not column.is_text or column.names_split:
            return False
        # Data sets of questions name the article that a context comes from.
        if _NUMBER.sub("", title) in _CONTENT and not (title in _TITLES and count > 1):
            return True
        if all(value.startswith(("[", "{")) for value in column.values):  # Such as tokens.
            return False
        is_long = column.characters > _SHORT * column.filled and 2 * column.codes <= column.filled
        is_category = 2 * len(column.values) <= column.filled and not is_long
        is_prose = is_long or 2 * column.phrases > column.filled
        return is_prose and not (is_category or _REMARKS.search(title))

    # A nested key is looked at as a part of its object.
    unused = [i for i in table.unused() if not table.is_part(i) and "." not in table.title(i)[:-1]]
    columns = profile(table.all_rows, unused)
    if dropped := [table.name(column.index) for column in columns if is_content(column)]:
        example = ",".join(table.titles[index].strip() for index in table.chosen)
        raise ValueError(
            f"{table.path} also has text under {' and '.join(dropped)}. Name the columns to read "
            f"in `columns`, with the target last, as in {example}. Several sources are joined."
        )
