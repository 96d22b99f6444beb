"""The sheets of a workbook, as rows of what their cells show."""

import bisect
import contextlib
import itertools
import zipfile
import zlib
from typing import Any, Self
from xml.etree import ElementTree

from keras_xformer.data.blocks import Row
from keras_xformer.data.lines import InputFile
from keras_xformer.data.number_formats import plain, shown
from keras_xformer.data.sheet_xml import Place, Survey, reference, survey_ods, survey_xlsx

# calamine holds every cell up to the last row and column, whether it is filled or not.
_FREE_AREA, _MAX_AREA_PER_VALUE = 1_000_000, 50


class SheetCell(str):
    """The text of a cell that holds something other than text.

    Attributes:
        number: The number that it holds, however it is rounded or formatted.
        fault: Why its text may not be what the sheet shows, if so.
    """

    number: float | None
    fault: str

    def __new__(cls, text: str, number: float | None = None, fault: str = "") -> Self:
        cell = super().__new__(cls, text)
        cell.number, cell.fault = number, fault
        return cell


def read_sheets(file: InputFile) -> dict[str, list[Row]]:
    """By name, the sheet that the file's part names, or else each visible one that is not empty."""
    from python_calamine import CalamineError

    faults = CalamineError, ElementTree.ParseError, KeyError, zipfile.BadZipFile, zlib.error
    try:
        with contextlib.ExitStack() as stack:
            is_zipped = zipfile.is_zipfile(file.local)
            archive = stack.enter_context(zipfile.ZipFile(file.local)) if is_zipped else None
            sheets = _sheets(file, archive)
    except faults as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{file.path} is damaged, or is not a spreadsheet: {reason:.200}"
        ) from None
    if not any(sheets.values()):
        raise ValueError(f"{file.path}{' has a sheet that' if file.part.sheet else ''} is empty.")
    return {name: rows for name, rows in sheets.items() if rows}


def _sheets(file: InputFile, archive: zipfile.ZipFile | None) -> dict[str, list[Row]]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    members = archive.namelist() if archive else []
    is_ods = "content.xml" in members
    surveys = survey_ods(archive) if archive and is_ods else {}
    for name, found in surveys.items():  # calamine loads these as it opens the file.
        _check_extent(file, name, found)
    with file.local.open("rb") as binary:
        book = CalamineWorkbook.from_filelike(binary)
    listed = [x for x in book.sheets_metadata if x.typ == SheetTypeEnum.WorkSheet]
    names = [x.name for x in listed if x.visible == SheetVisibleEnum.Visible]
    if (asked := file.part.sheet) is not None:
        names = [x.name for x in listed if x.name.casefold() == str(asked).casefold()]
        if not names:
            known = ", ".join(repr(x.name) for x in listed)
            raise ValueError(f"{file.path} has no sheet named {asked!r}. It has {known}.")
    sheets = {}
    for name in names:
        if archive and "xl/workbook.xml" in members:
            surveys[name] = survey_xlsx(archive, name)
            _check_extent(file, name, surveys[name])
        sheet = book.get_sheet_by_name(name, load_merged_cells=not is_ods)
        survey = surveys.get(name)
        rows = _rows(sheet, survey)
        _fill_merged(rows, survey.merged if survey and is_ods else sheet.merged_cell_ranges)
        sheets[name] = [(index + 1, cells) for index, cells in rows.items()]
    return sheets


def _check_extent(file: InputFile, name: str, survey: Survey) -> None:
    area = (survey.lowest[0] + 1) * (survey.rightmost[1] + 1)
    if area > max(_FREE_AREA, _MAX_AREA_PER_VALUE * survey.filled):
        ends = " and ".join(dict.fromkeys(map(reference, (survey.lowest, survey.rightmost))))
        raise ValueError(
            f"The sheet {name!r} of {file.path} has only {survey.filled:,} values, but reaches "
            f"to {ends}. Delete the stray cells outside its table."
        )


def _rows(sheet: Any, survey: Survey | None) -> dict[int, list[str]]:
    """Those that hold anything, by index. The empty columns on the left keep their numbers."""
    rows, left = {}, (sheet.start or (0, 0))[1]
    for row, values in enumerate(sheet.iter_rows(preserve_errors=True) if sheet.height else ()):
        if values.count("") < len(values):
            cells = [_cell(x, (row, column), survey) for column, x in enumerate(values, left)]
            rows[row] = [""] * left + cells
    if survey:
        for (top, start), (bottom, end), text in survey.texts:
            for row, column in itertools.product(range(top, bottom + 1), range(start, end + 1)):
                if isinstance(cell := _at(rows, row, column), SheetCell):
                    rows[row][column] = SheetCell(text, cell.number)
        for row, column in survey.uncomputed:
            fault = "a formula that was never computed. Open the file in a spreadsheet and save it"
            cells = rows.setdefault(row, [])
            cells += [""] * (survey.rightmost[1] + 1 - len(cells))
            cells[column] = SheetCell("=", fault=fault)
    return {row: rows[row] for row in sorted(rows) if "".join(rows[row]).strip()}


def _at(rows: dict[int, list[str]], row: int, column: int) -> str:
    cells = rows.get(row, [])
    return cells[column] if column < len(cells) else ""


def _cell(value: Any, place: Place, survey: Survey | None) -> str:
    if isinstance(value, str | bool):
        return str(value)
    if error := getattr(value, "value", None):
        return SheetCell(error, fault=f"the error {error}. Mend its formula")
    number = value if isinstance(value, int | float) else None
    bare = str(value) if number is None else plain(number)
    if survey:
        code = survey.formats.get(place, "General")
        text = shown(value, code) if code else None
        advice = "Give the cell another format, or save the sheet as CSV"
    else:  # Of the binary formats, calamine tells no number format.
        text = bare if number is not None and float(number).is_integer() else None
        advice = "Save the file as .xlsx or CSV"
    if text is None:
        return SheetCell(bare, number, f"{bare}, in a format whose look is not known. {advice}")
    return SheetCell(text, number)


def _fill_merged(rows: dict[int, list[str]], merged: list[tuple[Place, Place]]) -> None:
    """A merged cell stands in each of its rows. A title that spans columns stays one cell."""
    indices = list(rows)
    for (top, column), (bottom, _) in merged:
        if cell := _at(rows, top, column):
            for row in indices[bisect.bisect(indices, top) : bisect.bisect(indices, bottom)]:
                rows[row][column] = cell
