"""Workbooks: which sheet is read, and that a cell is what the sheet shows."""

import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

import keras_xformer as kx
from keras_xformer.data.number_formats import shown

FILES = Path(__file__).with_name("files")
CLASSES = [["text", "label"], ["lost it", "card"], ["how much", "fee"]]
NOTES = [["Made by", "Ann"], ["Checked in", "May"]]


def workbook(folder, change=lambda sheet: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(sheet)
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def opendocument(folder, *rows):
    spaces = " ".join(
        f'xmlns:{x}="urn:oasis:names:tc:opendocument:xmlns:{x}:1.0"'
        for x in ("office", "table", "text")
    )
    with zipfile.ZipFile(folder / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="One">{"".join(rows)}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return folder / "a.ods"


def ods_row(*cells, repeated=1):
    start = f'<table:table-row table:number-rows-repeated="{repeated}">'
    return f"{start}{''.join(cells)}</table:table-row>"


def ods_cell(text, attributes='office:value-type="string"'):
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


def test_a_merged_cell_stands_in_each_of_its_rows(tmp_path):
    _, contexts, answers = kx.read_questions(FILES / "merged.xlsx")
    assert [x.text for (x,) in answers] == ["nine", "nine", "1932", "the city"]
    assert contexts[2:] == ["The museum was built in 1932 by the city."] * 2

    def merge(sheet):
        sheet.merge_cells("B1:C1")
        sheet.merge_cells("C3:C5")

    rows = [[None, "My intents"], *([None, *x] for x in CLASSES[:2]), [], [None, "it broke"]]
    path = workbook(tmp_path, merge, one=rows)
    assert kx.read_classes(path) == (["lost it", "it broke"], ["card", "card"])


def test_a_number_is_its_shown_text_but_a_score_is_its_value(tmp_path):
    answers = kx.read_questions(FILES / "number-formats.xlsx").answers
    assert [x.text for (x,) in answers] == ["15%", "9:30"]

    def format(sheet):
        sheet["B2"].number_format, sheet["C2"].number_format = "00000", "0%"
        sheet["C3"].number_format = "# ?/?"

    rows = [["text1", "text2", "score"], ["a", 1067, 0.156], ["b", "c", 1200.5]]
    found = kx.read_scored_pairs(workbook(tmp_path, format, one=rows))
    assert found == (["a", "b"], ["01067", "c"], [0.156, 1200.5])


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (0.125, "0.0%", "12.5%"),
        (2.5, "0", "3"),
        (0.5, "#.##", ".5"),
        (1234567.891, '"$"#,##0.00', "$1,234,567.89"),
        (-1200, "#,##0;[Red](#,##0)", "(1,200)"),
        (-3, '0 "kg"', "-3 kg"),
        (9.5, r"#,##0.00\ [$€-407]", "9.50 €"),
        (5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$5.00"),
        (datetime.date(2021, 3, 7), "dd.mm.yyyy", "07.03.2021"),
        (datetime.date(2021, 3, 7), "[$-409]dddd, mmmm d, yyyy;@", "Sunday, March 7, 2021"),
        (datetime.datetime(2021, 3, 7, 0, 5), "m/d/yy h:mm AM/PM", "3/7/21 12:05 AM"),
        (datetime.time(0, 5, 9), "mm:ss", "05:09"),
        (datetime.date(2021, 3, 7), "[$-407]d. mmmm", None),
        (5, "0.00E+00", None),
        (5, "[>9]0;0.0", None),
        (5000, "0,", None),
        (5551234, "000-0000", None),
    ],
)
def test_number_formats(value, code, text):
    assert shown(value, code) == text


@pytest.mark.parametrize(
    ("value", "code", "message"),
    [
        (0.5, "# ?/?", "a format whose look is not known"),
        (
            datetime.date(2021, 3, 7),
            "mm-dd-yy",
            "2021-03-07, in a format",
        ),  # As the computer is set.
        ("#N/A", "General", "the error #N/A"),
        ("=UPPER(A2)", "General", "a formula that was never computed"),
    ],
)
def test_a_cell_whose_text_is_unknown_is_refused_if_it_is_read(tmp_path, value, code, message):
    def format(sheet):
        sheet["C2"].number_format = code

    path = workbook(tmp_path, format, one=[["source", "target", "checked"], ["a", "b", value]])
    assert kx.read_pairs(path) == (["a"], ["b"])
    with pytest.raises(ValueError, match=f"row 2, has in 'checked' .*{message}"):
        kx.read_pairs(path, ["source", "checked"])


def test_opendocument_shows_and_merges_too(tmp_path):
    share = 'office:value-type="percentage" office:value="0.15" table:number-rows-spanned="2"'
    path = opendocument(
        tmp_path,
        ods_row("<table:table-cell/>", repeated=2),
        ods_row(ods_cell("source"), ods_cell("target")),
        ods_row(ods_cell("a"), ods_cell("15 %", share)),
        ods_row(ods_cell("b"), "<table:covered-table-cell/>"),
        ods_row('<table:table-cell table:number-columns-repeated="1024"/>', repeated=1048570),
    )
    assert kx.read_pairs(path) == (["a", "b"], ["15 %", "15 %"])


def test_the_one_sheet_that_holds_such_data_is_read(tmp_path, capsys):
    assert kx.read_classes(FILES / "second-sheet.xlsx") == (["lost it"], ["card"])
    tokens = [["Word", "Tag"], ["Oslo", "B-LOC"], [], [12, "O"]]
    path = workbook(tmp_path, notes=NOTES, form=CLASSES[:1], data=CLASSES, names=tokens)
    assert kx.read_classes(path).labels == ["card", "fee"]
    assert kx.read_entities(path)[:2] == (["Oslo", "12"], [[(0, 4, "LOC")], []])
    assert capsys.readouterr().err == ""
    path = workbook(tmp_path, notes=[["Read me"]], data=[["a", "b"]])
    assert kx.read_pairs(path) == (["a"], ["b"])


def test_among_several_a_sheet_must_be_named(tmp_path):
    path = workbook(tmp_path, May=CLASSES[:2], June=CLASSES[::2], notes=NOTES)
    with pytest.raises(ValueError, match=r"several sheets.* one of 'May', 'June' in `sheet`"):
        kx.read_classes(path)
    assert kx.read_classes(path, sheet="june").labels == ["fee"]
    with pytest.raises(ValueError, match=r"no sheet named 'July'. It has 'May', 'June', 'notes'"):
        kx.read_classes(path, sheet="July")
    with pytest.raises(ValueError, match="is no workbook"):
        kx.read_classes(FILES / "joined.csv", sheet="May")
    path = workbook(tmp_path, Test=CLASSES[:2], Train=CLASSES[::2])
    assert kx.read_classes(path).labels == ["fee"]


def test_a_stray_cell_costs_nothing(tmp_path):
    far = workbook(tmp_path, lambda sheet: sheet.cell(1048576, 26, "x"), one=CLASSES)
    gap = '<table:table-cell table:number-columns-repeated="25"/>'
    for path in (
        far,
        opendocument(tmp_path, ods_row(gap, repeated=1048575), ods_row(gap, ods_cell("x"))),
    ):
        with pytest.raises(ValueError, match=r"reaches to Z1048576. Delete the stray cells"):
            kx.read_classes(path)

    def colour(sheet):
        sheet.cell(1048576, 26).number_format = "0%"

    assert kx.read_classes(workbook(tmp_path, colour, one=CLASSES)).labels == ["card", "fee"]
