"""Reading files as people save them, and replacing files whole."""

import csv
import io
import json

import pytest

import keras_xformer as kx

PAIRS = [
    ("Hello, world; again.", "Grüß dich, Welt."),
    ('"Stop," he said.', "„Halt“, sagte er."),
    ("The cat got fat.", "Die Katze wurde für 5 € dick."),
]


def table(separator, *top, rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([*top, *rows])
    return text.getvalue()


def written(folder, content, name="file.txt"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "lines",
    [[PAIRS[0][1], "", PAIRS[2][1]], ["für"], ["ab"], ["é", "b"], ["£5"], ["€"], ["“AMANHÃ” sim"]],
)
def test_encodings_and_line_ends(tmp_path, encoding, end, lines):
    for text in (end.join(lines), end.join(lines) + end):
        assert kx.read_lines(written(tmp_path, text.encode(encoding))) == lines


def test_only_the_files_own_line_end_ends_a_line(tmp_path):
    lines = ["a\u2028b\x85c", "d\x0be\x0cf\rg\x1ch", "🐈 猫 кот"]
    assert kx.read_lines(written(tmp_path, "\n".join(lines))) == lines


def test_a_named_encoding(tmp_path):
    assert kx.read_lines(written(tmp_path, "кот".encode("cp1251")), "cp1251") == ["кот"]
    assert kx.read_lines(written(tmp_path, "кот".encode("utf-8-sig")), "cp1251") == ["кот"]
    assert kx.read_lines(written(tmp_path, "\ufeffкот".encode("utf-16-be"))) == ["кот"]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("separator", ",;\t")
def test_line_breaks_inside_a_cell_stay(tmp_path, separator, end):
    rows = [("a\r\nb", "c\n\nd\n"), ("e\rf", "\ng")]
    text = "".join(f'"{source}"{separator}"{target}"{end}' for source, target in rows)
    assert [*zip(*kx.read_pairs(written(tmp_path, text)), strict=True)] == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        ("grün\nschön ".encode() + b"\x81\n", "line 2 is not valid utf-8"),
        ("Äpfel und Öl\n\u201dFuß".encode()[:-1], "line 2 is not valid utf-8"),
        ("a\nb\ncafé".encode("cp1252"), "line 3 is not valid utf-8.*--encoding"),
        ("a\rb\rcafé au lait".encode("cp1252"), "line 3 is not valid utf-8"),
        ("cat".encode("utf-16-le"), "line 1 holds binary data.*--encoding"),
        (b"text\n\0\0\0\0", "damaged or not text"),
        (bytes(range(256)) * 4, "damaged or not text"),
    ],
)
def test_bad_files_are_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"file.txt.*{message}"):
        kx.read_lines(written(tmp_path, content))


def test_parallel_files(tmp_path):
    source = written(tmp_path, "a\n\nc\n\n\n", "a.en")
    assert kx.read_parallel(source, written(tmp_path, "x\ny\nz")) == (
        ["a", "", "c"],
        ["x", "y", "z"],
    )
    with pytest.raises(ValueError, match=r"a\.en has 5 lines, but .*file\.txt has 2"):
        kx.read_parallel(source, written(tmp_path, "x\ny\n"))


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.tsv", "\n".join(map("\t".join, PAIRS)), None),
        ("a.tsv", table("\t"), None),
        ("a.csv", table(","), None),
        ("a.csv", table(";", ["SOURCE", " Target"], [], ["", ""]), None),
        ("a.csv", table(",", ["My sentences"], [], ["source", "target"]), None),
        ("a.csv", table(",", ["English", "German"]), None),
        ("a.csv", table(",", ["Exported on", "1 May"], ["source_text", "target_text"]), None),
        ("a.csv", table(",", ["", "en", "de"], rows=[(7, *pair) for pair in PAIRS]), None),
        ("a.csv", table(",", [0, 1]), None),
        ("a.csv", table(",", ["My sentences"], ["en", "de"]), None),
        ("a.csv", table(",", ["tgt", "id", "src"], rows=[(t, 1, s) for s, t in PAIRS]), None),
        ("a.csv", table(",", ["B", "id", "A"], rows=[(t, 1, s) for s, t in PAIRS]), ["a", "b"]),
        ("a.tsv", table("\t", rows=[(i, *pair) for i, pair in enumerate(PAIRS)]), None),
        ("a.tsv", table("\t", rows=[(1, t, s) for s, t in PAIRS]), ["3", "2"]),
        ("a.jsonl", "\n\n".join(json.dumps({"Target": t, "source": s}) for s, t in PAIRS), None),
        ("a.jsonl", "\n".join(json.dumps({"de": t, "en": s}) for s, t in PAIRS), ["en", "de"]),
    ],
)
def test_tables(tmp_path, name, text, columns):
    assert [*zip(*kx.read_pairs(written(tmp_path, text, name), columns), strict=True)] == PAIRS


def test_a_pair_that_looks_like_a_header_loses_nothing(tmp_path):
    pairs = kx.read_pairs(written(tmp_path, "ich\tI\nes\tit\nText\tTranslation\nwir\twe"))
    assert pairs.sources == ["ich", "es", "Text", "wir"]


def test_a_corpus_keeps_its_quotation_marks(tmp_path):
    pairs = kx.read_pairs(written(tmp_path, '"Go."\t"Geh."\n"Run\tLauf\nStop"\tHalt\n'))
    assert pairs == (['"Go."', '"Run', 'Stop"'], ['"Geh."', "Lauf", "Halt"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "one column\nonly\n", "is not a table"),
        ("a.tsv", "x\ta\tb\ny\tc\td\n", "has 3 columns. Say which 2"),
        ("a.tsv", "a\tb\nc\td\ne\tf\tg\n", "line 3, has 3 columns, not 2"),
        ("a.tsv", "a\tb\nc\nd\te\n", "line 2, has 1 columns, not 2"),
        ("a.csv", "source,target\n", "no rows"),
        ("a.csv", "a; b,c\nd; e,f", "Both commas and semicolons"),
        ("a.jsonl", '{"source": "a", "target": {"de": "b"}}', "an object where text"),
        ("a.jsonl", '{"source": "a", "target": "b"}\n{"sou', "line 2, is not a JSON object"),
        ("a.jsonl", '{"x": "a", "y": "b"}', "no columns named source and target"),
    ],
)
def test_bad_tables_are_named(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        kx.read_pairs(written(tmp_path, text, name))
