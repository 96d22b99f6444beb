"""A file's rows, whatever its format. Each format is parsed by a library, a part at a time."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from keras_xformer._progress import counted
from keras_xformer.data.delimited import one_column, table_rows
from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.data.parts import Part, serving, use_of
from keras_xformer.data.rows import Rows
from keras_xformer.data.sheets import read_sheets
from keras_xformer.data.streams import MAX_LINE_CHARACTERS

Record = dict[str, Any]
Records = Iterator[tuple[int, Any]]  # Each with its number. Nearly always a `Record`.

_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # How .xlsx and .ods begin, and .xls.
_FASTTEXT_LABEL = re.compile(r"(?:^| +)__label__([^\s,;]+)(?= |$)")
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.(gz|xz|bz2))?$", re.IGNORECASE)
_SQUAD = re.compile(
    r'(?s)\{\s*("version"[^,]*,\s*)?"data"\s*:\s*\[\s*\{.*?"(paragraphs|question)"\s*:'
)
_TMX_CODE = frozenset({"bpt", "ept", "it", "ph", "ut"})  # They hold a document's markup.
_XML_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"


class Source(NamedTuple):
    """An opened file, which has either `records` with named fields or plain `rows`.

    Attributes:
        format: Its name.
        unit: What the numbers of its rows count.
        class_names: By field, the names that Hugging Face's `datasets` stored for its integers.
        absorbed: That of its `KnownLayout`, if it has one.
        is_sheet: Whether its cells may be `SheetCell`s.
        sheets: Those of a workbook that has several. See `one_sheet`.
    """

    format: str
    unit: str
    records: Stream[tuple[int, Any]] | None = None
    rows: Rows | None = None
    class_names: dict[str, list[str]] = {}  # noqa: RUF012
    absorbed: str = "(?!)"
    is_sheet: bool = False
    sheets: dict[str, "Source"] = {}  # noqa: RUF012


def open_source(file: InputFile, keep_spaces: bool = False) -> Source:
    """The file in the format that its content shows, or else as a delimited table."""
    return open_structured(file) or Source("a table", "line", rows=table_rows(file, keep_spaces))


def open_texts(file: InputFile) -> Source:
    """The same for a reader of one column, which may be the table's only one."""
    return open_structured(file) or Source(
        "a table", "line", rows=one_column(file) or table_rows(file)
    )


def open_structured(file: InputFile) -> Source | None:
    """The same, or None for a file that is just lines of text."""
    with file.local.open("rb") as binary:
        mark = binary.read(5)
    if mark.startswith(_SPREADSHEETS):
        return _spreadsheet(file)
    if file.part.sheet is not None:
        raise ValueError(f"{file.path} is no workbook, so `sheet` does not apply.")
    if re.fullmatch(rb"PAR1[\x00-\x08\x0e-\x1f]", mark):
        return _parquet(file)
    start = next((text.lstrip() for text in file.chunks() if text.strip()), "")
    if not start:
        raise ValueError(f"{file.path} is empty.")
    line, _, rest = start.partition("\n")
    is_named_json = _JSON_NAME.search(Path(file.path).name)
    if _SQUAD.match(start):
        return Source("SQuAD's JSON", "question", Stream(lambda: enumerate(_squad(file), 1)))
    if is_named_json and start.startswith("[") and not _has_json_lines(file):
        return Source("a JSON array", "item", Stream(lambda: _json_items(file)))
    if is_named_json or (isinstance(_parsed(line), dict) and rest.lstrip()[:1] in "{["):
        return Source("JSON Lines", "line", Stream(lambda: _json_lines(file)))
    if re.match(r"(?s)(<[?!].*?)?<tmx\b", start):
        return _tmx(file)
    if start.startswith("__label__") and _FASTTEXT_LABEL.match(line):
        return _fasttext(file)
    return None


@contextlib.contextmanager
def _parsing(file: InputFile, format: str, *faults: type[Exception]) -> Iterator[None]:
    try:
        yield
    except faults as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{file.path} is damaged, or is not {format}: {reason:.200}") from None


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _has_json_lines(file: InputFile) -> bool:
    """Whether a file that begins with a bracket has a list on each line, and is not one array."""
    head = ""
    for text in file.chunks():
        head += text
        first, _, rest = head.lstrip().partition("\n")
        if rest.strip() or len(head) > MAX_LINE_CHARACTERS:
            return bool(rest.strip()) and _parsed(first) is not None
    return False


def _json_lines(file: InputFile) -> Records:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{file.path}, line {number}, is not a JSON object: {_json_fault(line, error)}. "
                "The file must have an object on each line, or be one array of objects."
            ) from None
        yield number, value


def _json_fault(line: str, error: Exception) -> str:
    """The parser's own words, and where it stopped."""
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply, or has too long a number"
    if not (rest := line[error.pos :].strip()):
        return "the line ends before the object does"
    return f"{error.msg.removesuffix(' at').lower()} at {rest[:30]!r}"


def _json_items(file: InputFile, prefix: str = "item") -> Records:
    import ijson

    def items() -> Iterator[Any]:
        found = ijson.sendable_list()
        parser = ijson.items_coro(found, prefix, use_float=True)
        for text in filter(None, file.chunks()):
            parser.send(text.encode())
            yield from found
            found.clear()
        parser.close()
        yield from found

    with _parsing(file, "a standard JSON array, with no NaN or huge integer", ijson.JSONError):
        yield from enumerate(items(), 1)


def _squad(file: InputFile) -> Iterator[Any]:
    """Each question with its context. Some tools write them so, and not by article."""
    for _, article in _json_items(file, "data.item"):
        if "paragraphs" not in article:
            yield article
            continue
        with _parsing(file, "SQuAD's JSON", KeyError, TypeError):
            for paragraph in article["paragraphs"]:
                for asked in paragraph["qas"]:
                    answers = [] if asked.get("is_impossible") else asked.get("answers", [])
                    yield {
                        "question": asked["question"],
                        "context": paragraph["context"],
                        "answers": answers,
                    }


def _parquet(file: InputFile) -> Source:
    from pyarrow import ArrowException, parquet

    def records() -> Iterator[Record]:
        with _parsing(file, "Parquet", ArrowException, OSError):
            table = parquet.ParquetFile(file.local)
            for batch in counted(table.iter_batches(4096), table.metadata.num_rows, "rows", len):
                yield from batch.to_pylist()

    with _parsing(file, "Parquet", ArrowException, OSError):
        metadata = parquet.read_schema(file.local).metadata or {}
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = {key.lower(): found for key, x in features.items() if (found := _class_names(x))}
    return Source("Parquet", "row", Stream(lambda: enumerate(records(), 1)), class_names=names)


def _class_names(feature: Any) -> list[str] | None:
    """Those of a `ClassLabel`, or of a list of them."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    return _class_names(feature["feature"]) if "feature" in feature else feature.get("names")


def _spreadsheet(file: InputFile) -> Source:
    sheets = read_sheets(file)

    def source(name: str) -> Source:
        format = f"a spreadsheet, sheet {name!r}" if len(sheets) > 1 else "a spreadsheet"
        return Source(format, "row", rows=Rows.held(sheets[name]), is_sheet=True)

    first = source(next(iter(sheets)))
    return first._replace(sheets={x: source(x) for x in sheets}) if len(sheets) > 1 else first


def one_sheet(source: Source, part: Part, what: str, *tests: Callable[[Source], bool]) -> Source:
    """Of several sheets, the one that holds `what`, by the first of the tests that any passes."""
    if not source.sheets:
        return source
    passed = ([name for name, sheet in source.sheets.items() if test(sheet)] for test in tests)
    names = next(filter(None, passed), [])
    if names[1:] and all(map(use_of, names)):
        names = serving(names, part.use) or names
    if len(names) == 1:
        return source.sheets[names[0]]
    listed = ", ".join(map(repr, names or source.sheets))
    found = "several sheets that may hold" if names else "no sheet that clearly holds"
    argument = "validation_sheet" if part.use == "validation" else "sheet"
    raise ValueError(f"{part} has {found} {what}. Name one of {listed} in `{argument}`.")


def _tmx(file: InputFile) -> Source:
    """As in Hugging Face's layout for translations, with the source language first."""
    found = (_source_language(source, texts) for source, texts in _tmx_units(file))
    first = dict.fromkeys(itertools.islice(filter(None, found), 1), "")

    def records() -> Records:
        for number, (_, texts) in enumerate(_tmx_units(file), 1):
            yield number, {"translation": first | texts}

    return Source("TMX", "unit", Stream(records))


def _source_language(source: str, languages: Collection[str]) -> str | None:
    """Which of a unit's languages the header means. Either may add a region, as in en-us."""
    alike = (x for x in languages if re.split("[-_]", x)[0] == re.split("[-_]", source)[0])
    return source if source in languages else next(alike, None)


def _tmx_units(file: InputFile) -> Iterator[tuple[str, dict[str, str]]]:
    """The header's source language, and a unit's texts by language."""

    def events() -> Iterator[Any]:
        parser: Any = ElementTree.XMLPullParser(("start", "end"))
        for text in file.chunks():
            parser.feed(text)
            yield from parser.read_events()
        parser.close()

    source, body = "", None
    with _parsing(file, "TMX", ElementTree.ParseError):
        for event, element in events():
            name = _tag(element)
            if (event, name) == ("start", "header"):
                source = element.get("srclang", "").lower()
            elif (event, name) == ("start", "body"):
                body = element
            elif (event, name) == ("end", "tu") and body is not None:
                yield source, dict(map(_variant, element.iterfind("{*}tuv")))
                body.clear()


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _variant(variant: ElementTree.Element) -> tuple[str, str]:
    language = variant.get(_XML_LANGUAGE) or variant.get("lang", "")
    return language.lower(), "".join(map(_segment_text, variant.iterfind("{*}seg")))


def _segment_text(element: ElementTree.Element) -> str:
    inner = (("" if _tag(x) in _TMX_CODE else _segment_text(x)) + (x.tail or "") for x in element)
    return (element.text or "") + "".join(inner)


def _fasttext(file: InputFile) -> Source:
    has_several = any(len(_FASTTEXT_LABEL.findall(line)) > 1 for line in file)
    as_label: Callable[[list[str]], Any] = list if has_several else "".join

    def records() -> Records:
        for number, line in enumerate(file, 1):
            if line.strip():
                text, labels = _FASTTEXT_LABEL.sub("", line), _FASTTEXT_LABEL.findall(line)
                yield number, {"text": text.strip(), "label": as_label(labels)}

    return Source("fastText's format", "line", Stream(records))
