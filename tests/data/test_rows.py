"""Tables are split and checked a block at a time, which must not show in what is read."""

import csv
import io
import itertools
import json
import random
import tempfile
import tracemalloc

import pytest

import keras_xformer as kx
from keras_xformer.data import cells, labelled, rows, splitting, spooling, streams
from keras_xformer.data.columns import profile
from keras_xformer.data.delimited import table_rows
from keras_xformer.data.lines import InputFile
from keras_xformer.data.splitting import BrokenQuoting, Dialect, split


class Text:
    """Stands for a file that gives so many lines at a time."""

    def __init__(self, text, size):
        self.lines, self.size = io.StringIO(text, newline="").readlines(), size

    def byte_blocks(self, keep_ends):
        starts = range(0, len(self.lines), self.size)
        return ("".join(self.lines[start : start + self.size]).encode() for start in starts)


def by_csv(lines, separator, skip_spaces):
    """The rows that are not blank, and then the first line of any that is broken."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces, strict=True)
    found, line = [], 1
    try:
        for row in reader:
            found += [(line, row)] if "".join(row).strip() else []
            line = reader.line_num + 1
    except csv.Error:
        found.append(line)
    return found


def by_us(file, separator, skip_spaces):
    found = []
    try:
        for blocks in split(file, Dialect(separator, skips_spaces=skip_spaces)):
            found += [row for block in blocks for row in block.rows()]
    except BrokenQuoting as error:
        found.append(error.args[0])
    return found


def test_rows_lines_and_broken_quoting_are_those_of_the_csv_module(monkeypatch):
    monkeypatch.setattr(splitting, "_at_least", lambda _, parts: [*itertools.islice(parts, 1)])
    chance, broken = random.Random(0), 0
    pieces = [*'aé ,,;\t\n\n\r"', "\r\n", '""', ',"x"', '"a,\nb",', ', "c;\r\n""d"""\n', "\u2028"]
    for _ in range(2000):
        file = Text("".join(chance.choices(pieces, k=chance.randrange(16))), chance.randint(1, 4))
        dialect = chance.choice(",,;\t"), chance.random() < 0.5
        expected = by_csv(file.lines, *dialect)
        assert by_us(file, *dialect) == expected, (file.lines, dialect)
        broken += any(isinstance(x, int) for x in expected)
    assert 200 < broken < 1600


def test_an_unclosed_cell_is_given_up_at_the_limit_and_costs_linear_work(monkeypatch):
    sizes, split_rows = [], splitting._rows
    monkeypatch.setattr(splitting, "MAX_LINE_CHARACTERS", 10_000)
    monkeypatch.setattr(splitting, "_MAX_BYTES", 100)
    monkeypatch.setattr(splitting, "_rows", lambda x, y: sizes.append(len(x)) or split_rows(x, y))
    assert by_us(Text('a,b\nc,"d\n' + "e,f\n" * 20_000 + '"\n', 1), ",", True) == [
        (1, ["a", "b"]),
        2,
    ]
    assert sum(sizes) < 50_000


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK_BYTES", 2048)
    monkeypatch.setattr(splitting, "_MAX_BYTES", 2048)
    monkeypatch.setattr(rows, "_MAX_REMEMBERED", 20)


def write(path, table):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(table)
    return path


def examples(count, classes=3):
    return [[f'text {n}, "é"\nand more', str(n % classes)] for n in range(count)]


@pytest.mark.parametrize("classes", [3, 300])
def test_what_is_no_example_is_found_in_any_block(tmp_path, small_blocks, classes):
    given = examples(900, classes)
    extra = [["İÇERIK ", "Label"], ["", ""], ["unlabelled", "-1"]]
    table = [["İçerik", "label"], *given[:500], *extra, *given[500:], [" Subtotal: ", "="]]
    path = write(tmp_path / "a.csv", table)
    assert [*map(list, zip(*kx.read_classes(path, ["İçerik", "label"]), strict=True))] == given


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["late", "#N/A"], "line 1602, has a spreadsheet's error"),
        (["late", "NaN"], "line 1602, has no label, but 'NaN'"),
        (["late", "1", "more"], "line 1602, has 3 columns"),
        (["label", "text"], "header again in row 1602"),
    ],
)
def test_a_late_fault_is_refused_at_its_first_line(tmp_path, small_blocks, row, message):
    table = [["text", "label"], *examples(800, 50), row, *examples(100), row]
    with pytest.raises(ValueError, match=message):
        kx.read_classes(write(tmp_path / "a.csv", table))


def test_rows_share_no_list_of_labels(tmp_path):
    table = [["text", "labels"], *[["a text", "a,b"]] * 3]
    _, labels = kx.read_classes(write(tmp_path / "a.csv", table), multi_label=True)
    labels[0].clear()
    assert labels == [[], ["a", "b"], ["a", "b"]]


def test_records_may_hold_any_character_and_gain_keys_late(tmp_path):
    texts = ["a\0b", "\ud800", "\1", *["plain"] * 2200]
    records = [{"text": text} for text in texts] + [{"Labels": ["x"], "text": "last"}]
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    assert kx.read_classes(path) == ([*texts, "last"], [[]] * len(texts) + [["x"]])


def test_a_file_is_parsed_once_and_each_label_is_checked_once(tmp_path, monkeypatch):
    path = write(tmp_path / "a.csv", [["text", "label"], *examples(20_000)])
    sizes, checked, chunks, as_list = [], [], InputFile.chunks, labelled.as_list
    monkeypatch.setattr(
        InputFile, "chunks", lambda file: (sizes.append(len(x)) or x for x in chunks(file))
    )
    monkeypatch.setattr(labelled, "as_list", lambda cell: checked.append(cell) or as_list(cell))
    assert len(kx.read_classes(path).labels) == 20_000
    assert sum(sizes) < 2 * path.stat().st_size
    assert len(checked) < 20


def test_passes_over_a_spooled_file_may_overlap(tmp_path, monkeypatch, small_blocks):
    monkeypatch.setattr(spooling, "_MAX_BYTES_IN_MEMORY", 5000)
    given = examples(900)
    texts, _ = labelled.stream_classes(write(tmp_path / "a.csv", given), None, None)
    found = zip(texts, itertools.islice(texts, 400, None), strict=False)
    assert [*found] == [(a[0], b[0]) for a, b in zip(given, given[400:], strict=False)]


def test_a_stream_holds_no_more_of_a_larger_file(tmp_path):
    peaks = []
    for count in (12_000, 36_000):
        path = write(tmp_path / "a.csv", [["text", "label"], *examples(count)])
        tracemalloc.start()
        texts, labels = labelled.stream_classes(path, None, None)
        assert sum(1 for _ in zip(texts, labels, strict=True)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 300_000


@pytest.mark.parametrize("cause", ["too large", "no folder"])
def test_without_room_to_spool_the_file_is_parsed_again(tmp_path, monkeypatch, small_blocks, cause):
    monkeypatch.setattr(spooling, "_MAX_BYTES_IN_MEMORY", 1000)
    if cause == "too large":
        monkeypatch.setattr(spooling, "_MAX_BYTES", 5000)
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    given = examples(900)
    found = kx.read_classes(write(tmp_path / "a.csv", [["text", "label"], *given]))
    assert [*map(list, zip(*found, strict=True))] == given


def test_rows_of_many_widths_share_blocks_and_one_wide_row_swells_none(tmp_path):
    table = [["a"] * (1 + n % 3) for n in range(3000)]
    table[1000] = ["b"] * 5000
    blocks = [
        *table_rows(InputFile(write(tmp_path / "a.csv", [*table, *[["a", "b"]] * 3000]))).blocks
    ]
    assert [row for block in blocks for _, row in block.rows()][:3000] == table
    assert len(blocks) < 30
    assert sum(block.width * len(block.numbers) for block in blocks) < 150_000


def test_a_title_that_is_taken_for_the_header_is_refused(tmp_path):
    """Each row but the real header ends in a separator, so that one is not known as the header."""
    rows = [f"the cat {i},{'good' if i % 2 else 'bad'},seen twice," for i in range(9)]
    (path := tmp_path / "a.csv").write_text("\n".join(["My title", "source,target,note", *rows]))
    with pytest.raises(ValueError, match="does not reach column 2"):
        kx.read_classes(path, ["1", "2"])


@pytest.mark.parametrize("bits", [1, 16])
def test_labels_that_share_a_hash_or_a_beginning_stay_apart(tmp_path, monkeypatch, bits):
    monkeypatch.setattr(cells, "_HASH_BITS", bits)
    names = ["ab", "abc", 'a"b', "é" * 20 + "x", "é" * 20 + "y", "12345678", "123456789"]
    given = [[f"text {n}", names[n * n % 13 % 7]] for n in range(400)] + [["long", "z" * 200]]
    found = kx.read_classes(write(tmp_path / "a.csv", [["text", "label"], *given]))
    assert [*map(list, zip(*found, strict=True))] == given


def test_sentences_are_counted_alike_without_being_decoded(tmp_path, small_blocks):
    odd = [
        "a b",
        "12",
        "",
        "\u00a0 x",
        "x \u3000",
        "x \u00a0",
        "y" * 23,
        " 7 ",
        "東 京",
        'é "',
        "r2",
    ]
    texts = [odd[n % 11] if n % 3 else f"a sentence, number {n}" for n in range(1500)]
    texts = [text + " " * (n % 40) for n, text in enumerate(texts)]
    path = write(tmp_path / "a.csv", [[text, "x"] for text in texts])
    (column,) = profile(table_rows(InputFile(path)), [0])
    filled = [text.strip() for text in texts if text.strip()]
    assert column.is_skimmed
    assert (column.filled, column.phrases) == (len(filled), sum(" " in text for text in filled))
    assert column.numbers == sum(map(str.isdigit, filled))
    assert (column.values, column.characters) == (set(filled), len("".join(filled)))


@pytest.mark.parametrize("total", ["TOTAL", "MİTTELWERT", "Итого:", "合計", "\u00a0Sum"])
def test_a_total_is_found_among_texts_with_numbers_for_labels(tmp_path, small_blocks, total):
    given = examples(300)
    table = [["text", "label"], *given[:150], [total, "="], *given[150:]]
    if "İ" in total:  # A mean could be a review, unless it is last.
        table.append(table.pop(151))
    assert kx.read_classes(write(tmp_path / "a.csv", table)).texts == [x for x, _ in given]


def test_a_late_list_or_blank_among_plain_triplets_and_answers(tmp_path, small_blocks):
    table = [[f"query {n}", f"a text {n}", f"are others {n}"] for n in range(600)]
    table[200][2], table[350][2], table[500][2] = "array(['a', 'b'])", "\u3000", '\t["c"]'
    expected = [[row[2]] for row in table]
    expected[200], expected[350], expected[500] = ["a", "b"], [], ["c"]
    path = write(tmp_path / "a.csv", [["query", "positive", "negative"], *table])
    assert kx.read_triplets(path).negatives == expected
    path = write(tmp_path / "a.csv", [["question", "context", "answer"], *table])
    assert [[x.text for x in found] for found in kx.read_questions(path).answers] == expected


@pytest.mark.parametrize(("late", "is_id"), [("0998", True), ("997", False), ("9:8", False)])
def test_ids_and_a_first_label_are_told_from_every_row(tmp_path, small_blocks, late, is_id):
    table = [[str(n % 3), str(n), f"a title {n}", f"and its text {n}"] for n in range(1200)]
    table[998][1] = late
    path = write(tmp_path / "a.csv", table)
    assert profile(table_rows(InputFile(path)), [1])[0].is_id == is_id
    if is_id:
        assert kx.read_classes(path) == ([(x[2], x[3]) for x in table], [x[0] for x in table])


@pytest.mark.parametrize("count", [5, 900])
def test_binary_data_is_refused_at_its_line_where_lines_end_in_cr(tmp_path, small_blocks, count):
    (path := tmp_path / "a.csv").write_bytes(b"text,label\r" + b"a text,x\r" * count + b"\1,y\r")
    with pytest.raises(ValueError, match=f"line {count + 2} holds binary"):
        kx.read_classes(path)
