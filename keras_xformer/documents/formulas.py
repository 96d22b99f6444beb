"""Powers, indices and LaTeX, which stay whole, and the footnote marks that look like powers."""

import re
from collections.abc import Iterator

from keras_xformer.documents.templates import BRACES, enclosed
from keras_xformer.documents.units import Kind, Span, Unit, footnote_mark, kept

LATEX = "|".join(
    [
        r"\$\$[^$\x00]{1,2000}\$\$",
        r"(?<![\w$])\$(?=[^\s$])[^$\n\x00]{1,200}(?<=\S)\$(?!\w)",  # As Pandoc reads it.
        enclosed(r"\\\(", r"\\\)"),
        enclosed(r"\\\[", r"\\\]"),
        r"\\begin\{(?P<environment>\w{1,20}\*?)\}[^\x00]{0,2000}?\\end\{(?P=environment)\}",
        rf"(?<![\w\\])\\[A-Za-z]{{2,40}}(?:{BRACES})*",
    ]
)

# The patterns below read one character for each unit. These stand for what is not text.
_SUP, _SUB, _SCRIPT_END, _OPEN, _CLOSE, _SPAN = "\x01\x02\x03\x04\x05\x06"
_UP, _DOWN = "\x0e\x0f"  # Each unit of a superscript, and of a subscript.
_SCRIPT_TAG = re.compile(r"<(/?)su([bp])[\s>]", re.IGNORECASE)
_RAISED, _LOWERED = "¹²³⁰ⁱ⁴-ⁿ", "₀-ₜ"
_ANY_SCRIPT = re.compile(f"(?i:<su[bp])|[~^{_RAISED}{_LOWERED}]")

_INNER = rf"[^\0{_SUP}{_SUB}{_SCRIPT_END}]"
_ELEMENT = (
    rf"[{_SUP}{_SUB}](?:{_INNER}|[{_SUP}{_SUB}]{_INNER}{{0,40}}{_SCRIPT_END}){{0,60}}+{_SCRIPT_END}"
)
_SCRIPT = re.compile(
    rf"{_ELEMENT}|{_OPEN}{_ELEMENT}{_CLOSE}"
    rf"|[{_RAISED}]+|[{_LOWERED}]+"
    r"|(?<=[\w)])(?:\^[-+−]?(?:\w{1,20}+\^?|\([^()\0]{1,40}\))|~\w{1,20}~)"  # 2^32, and H~2~O.
)
_LETTER = "0-9A-Za-zÀ-ɏΑ-ω"
_TERM = (
    rf"[{_LETTER}{_SPAN}{_UP}{_DOWN}]|(?<=\d)[.,](?=\d)"
    rf"|{_OPEN}[{_LETTER}]{{1,2}}[{_UP}{_DOWN}]*{_CLOSE}"  # A variable in italics.
    r"|[(\[](?:(?![a-z]{3})[^()\[\]\0-\x05]){1,40}[)\]]"
)
_OPERATOR = r"[+=/*·−]|(?<![A-Za-z][a-z]{2})-(?![a-z]{3})"
_FORMULA = re.compile(rf"(?:{_TERM})(?:(?:{_OPERATOR})?(?:{_TERM}))*+")
_PROSE = re.compile(r"[^\W\d_]{3}.*\s|\s.*[^\W\d_]{3}", re.DOTALL)
# A raised sign after a plain word, or after nothing, is a footnote's or a trade mark's.
_FOOTNOTE = re.compile(
    r"(?:(?!(?:cos|exp|log|mol|sec|sin|tan)\W)[A-Za-zÀ-ɏ][a-zß-ɏ]{2,}|[Ii]t|us|me|do|go|up|so|)"
    rf"(?P<mark>{_UP}+)"
)


def formulas(units: list[Unit]) -> Iterator[Span]:
    """Each superscript or subscript, together with what it belongs to."""
    if not _ANY_SCRIPT.search("".join(unit.source for unit in units)):
        return
    text = _SCRIPT.sub(_as_script, "".join(map(_as_character, units)))
    for found in _FORMULA.finditer(text):
        if footnote := _FOOTNOTE.fullmatch(text, *found.span()):
            yield (*footnote.span("mark"), footnote_mark)
        elif _UP in found[0] or _DOWN in found[0]:
            yield (*found.span(), kept)


def _as_script(found: re.Match[str]) -> str:
    """Small print, such as a caption in `<sub>`, stays text."""
    if _PROSE.search(found[0]):
        return found[0]
    return (_DOWN if re.match(f"[{_SUB}~{_LOWERED}]", found[0]) else _UP) * len(found[0])


def _as_character(unit: Unit) -> str:
    if unit.kind in (Kind.TEXT, Kind.BREAK):
        return max(unit.text, " ")
    if unit.kind is Kind.WALL:
        return "\0"
    if (tag := _SCRIPT_TAG.match(unit.source)) and unit.source.count("<") == 1:
        return _SCRIPT_END if tag[1] else _SUP if tag[2] in "pP" else _SUB
    if unit.kind is Kind.KEPT:
        return _SPAN
    return {Kind.OPEN: _OPEN, Kind.CLOSE: _CLOSE}.get(unit.kind, "?")
