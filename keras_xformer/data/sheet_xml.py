"""What calamine does not tell of a sheet: its extent before it is loaded, and how cells look."""

import dataclasses
import posixpath
import re
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

Place = tuple[int, int]  # A row and a column, from 0.

_REFERENCE = re.compile(r"([A-Z]+)(\d+)")
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"

# The formats that an .xlsx file names only by number. The others that are built in, such as the
# short date, look as each computer is set.
_BUILT_IN = {
    "0": "General",
    "1": "0",
    "2": "0.00",
    "3": "#,##0",
    "4": "#,##0.00",
    "9": "0%",
    "10": "0.00%",
    "15": "d-mmm-yy",
    "16": "d-mmm",
    "17": "mmm-yy",
    "18": "h:mm AM/PM",
    "19": "h:mm:ss AM/PM",
    "20": "h:mm",
    "21": "h:mm:ss",
    "37": "#,##0;(#,##0)",
    "38": "#,##0;(#,##0)",
    "39": "#,##0.00;(#,##0.00)",
    "40": "#,##0.00;(#,##0.00)",
    "45": "mm:ss",
    "49": "@",
}


@dataclasses.dataclass
class Survey:
    """The facts about one sheet.

    Attributes:
        filled: The number of cells that the file spells out with a value.
        lowest: The place of a value in the last row, as `rightmost` is of one in the last column.
        formats: Each number's format, or None if it depends on the computer. Only in .xlsx.
        uncomputed: The formulas that were saved without a result. Only in .xlsx.
        texts: The first and last place of a repeated number or date, and what it shows. Only in
            OpenDocument.
        merged: The first and last place of each merged range. Only in OpenDocument.
    """

    filled: int = 0
    lowest: Place = (0, 0)
    rightmost: Place = (0, 0)
    formats: dict[Place, str | None] = dataclasses.field(default_factory=dict)
    uncomputed: set[Place] = dataclasses.field(default_factory=set)
    texts: list[tuple[Place, Place, str]] = dataclasses.field(default_factory=list)
    merged: list[tuple[Place, Place]] = dataclasses.field(default_factory=list)

    def count(self, place: Place) -> None:
        """Note a cell that has a value."""
        self.filled += 1
        self.lowest = max(self.lowest, place)
        if place[1] > self.rightmost[1]:
            self.rightmost = place


def reference(place: Place) -> str:
    """As in B7."""
    letters, column = "", place[1] + 1
    while column:
        column, letter = divmod(column - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return f"{letters}{place[0] + 1}"


def survey_xlsx(archive: zipfile.ZipFile, name: str) -> Survey:
    """That of the sheet with this name."""
    survey, formats, row = Survey(), _formats(archive), -1
    for element in _elements(archive, _sheet_path(archive, name), "row"):
        row, column = int(element.get("r", row + 2)) - 1, -1
        for cell in element:
            found = _REFERENCE.fullmatch(cell.get("r", "").upper())
            row, column = (int(found[2]) - 1, _column(found[1])) if found else (row, column + 1)
            parts, kind = {_tag(part): part.text for part in cell}, cell.get("t", "n")
            if parts.get("v") or "is" in parts or "f" in parts:
                survey.count((row, column))
            if kind in ("n", "d") and parts.get("v"):
                survey.formats[row, column] = formats.get(cell.get("s", "0"), "General")
            elif "f" in parts and not parts.get("v") and kind != "str":
                survey.uncomputed.add((row, column))
    return survey


def _column(letters: str) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _sheet_path(archive: zipfile.ZipFile, name: str) -> str:
    sheets = _elements(archive, "xl/workbook.xml", "sheet")
    ids = {x.get("name"): value for x in sheets for key, value in x.items() if key.endswith("}id")}
    links = _elements(archive, "xl/_rels/workbook.xml.rels", "Relationship")
    target = {link.get("Id"): link.attrib["Target"] for link in links}[ids[name]]
    return posixpath.join("" if target.startswith("xl/") else "xl", target).lstrip("/")


def _formats(archive: zipfile.ZipFile) -> dict[str, str | None]:
    """The number format of each style."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    own = {x.get("numFmtId"): x.get("formatCode") for x in styles.iterfind("{*}numFmts/*")}
    ids = (style.get("numFmtId", "0") for style in styles.iterfind("{*}cellXfs/*"))
    return {str(index): own.get(key) or _BUILT_IN.get(key) for index, key in enumerate(ids)}


def survey_ods(archive: zipfile.ZipFile) -> dict[str, Survey]:
    """Those of all sheets, by name."""
    surveys, survey, row = {}, Survey(), 0
    for element in _elements(archive, "content.xml", "table", "table-row"):
        if _tag(element) == "table":
            surveys[element.get(f"{_TABLE}name", "")], survey, row = survey, Survey(), 0
            continue
        height, column = _number(element, "rows-repeated"), 0
        for cell in element:
            width = _number(cell, "columns-repeated")
            first, last = (row, column), (row + height - 1, column + width - 1)
            if kind := cell.get(_VALUE_TYPE):
                survey.count(last)
            text = "".join(x for part in cell.iterfind("{*}p") for x in part.itertext())
            if text and kind not in (None, "string", "boolean"):
                survey.texts.append((first, last, text))
            if (spanned := _number(cell, "rows-spanned")) > 1:
                survey.merged.append((first, (row + spanned - 1, column)))
            column += width
        row += height
    return surveys


def _number(element: ElementTree.Element, name: str) -> int:
    return int(element.get(f"{_TABLE}number-{name}", 1))


def _elements(archive: zipfile.ZipFile, path: str, *tags: str) -> Iterator[ElementTree.Element]:
    """Each is emptied once the next is asked for."""
    member = {name.lower().replace("\\", "/"): name for name in archive.namelist()}[path.lower()]
    with archive.open(member) as file:
        for _, element in ElementTree.iterparse(file):
            if _tag(element) in tags:
                yield element
                element.clear()


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]
