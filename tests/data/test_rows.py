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
from keras_xformer.data import labelled, rows, splitting, spooling, streams
from keras_xformer.data.delimited import table_rows
from keras_xformer.data.lines import InputFile
from keras_xformer.data.splitting import BrokenQuoting, split_quoted


class Text:
    """Stands for a file that gives so many lines at a time."""

    def __init__(self, text, size):
        self.lines, self.size = io.StringIO(text, newline="").readlines(), size

    def blocks(self, keep_ends):
        starts = range(0, len(self.lines), self.size)
        return ("".join(self.lines[start : start + self.size]) for start in starts)


def by_csv(lines, separator, skip_spaces):
    """The rows that are not blank, and then the first line of any that is broken."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces, strict=True)
    found, line = [], 1
    try:
        for cells in reader:
            found += [(line, cells)] if "".join(cells).strip() else []
            line = reader.line_num + 1
    except csv.Error:
        found.append(line)
    return found


def by_us(file, separator, skip_spaces):
    found = []
    try:
        for blocks in split_quoted(file, separator, skip_spaces):
            found += [row for block in blocks for row in block.rows()]
    except BrokenQuoting as error:
        found.append(error.args[0])
    return found


def test_rows_lines_and_broken_quoting_are_those_of_the_csv_module():
    chance, broken = random.Random(0), 0
    pieces = [*'aé ,,;\t\n\n\r"', "\r\n", '""', ',"x"', '"a,\nb",', ', "c;\r\n""d"""\n', "\u2028"]
    for _ in range(5000):
        file = Text("".join(chance.choices(pieces, k=chance.randrange(16))), chance.randint(1, 4))
        dialect = chance.choice(",,;\t"), chance.random() < 0.5
        expected = by_csv(file.lines, *dialect)
        assert by_us(file, *dialect) == expected, (file.lines, dialect)
        broken += any(isinstance(x, int) for x in expected)
    assert 500 < broken < 4000


def test_an_unclosed_cell_is_given_up_at_the_limit_and_costs_linear_work(monkeypatch):
    sizes, around_quoted = [], splitting._around_quoted
    monkeypatch.setattr(splitting, "MAX_LINE_CHARACTERS", 10_000)
    monkeypatch.setattr(
        splitting,
        "_around_quoted",
        lambda x, *rest: sizes.append(len(x)) or around_quoted(x, *rest),
    )
    assert by_us(Text('a,b\nc,"d\n' + "e,f\n" * 20_000 + '"\n', 1), ",", True) == [
        (1, ["a", "b"]),
        2,
    ]
    assert sum(sizes) < 50_000


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK_BYTES", 2048)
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
    texts = ["a\0b", "\ud800", "\1", *["plain"] * 1200]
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
    assert [cells for block in blocks for _, cells in block.rows()][:3000] == table
    assert len(blocks) < 30
    assert sum(block.width * len(block.numbers) for block in blocks) < 150_000


def test_a_title_that_is_taken_for_the_header_is_refused(tmp_path):
    """Each row but the real header ends in a separator, so that one is not known as the header."""
    rows = [f"the cat {i},{'good' if i % 2 else 'bad'},seen twice," for i in range(9)]
    (path := tmp_path / "a.csv").write_text("\n".join(["My title", "source,target,note", *rows]))
    with pytest.raises(ValueError, match="does not reach column 2"):
        kx.read_classes(path, ["1", "2"])
