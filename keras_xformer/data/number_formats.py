"""A spreadsheet's number or date, as its cell's format shows it in English."""

import datetime
import decimal
import re

_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
_MONTHS = (
    "January February March April May June July August September October November December".split()
)

_SECTION = re.compile(r'(?:"[^"]*"|\\.|[^;])+')
_TOKEN = re.compile(
    r'(?i)"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|[#0?][#0?,]*(?:\.[#0?]+)?|([ymdhs])\1*|.'
)
_COLOUR = re.compile(r"(?i)\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]")
_CURRENCY = re.compile(r"\[\$([^-\]]*)(?:-(\w+))?\]")  # Its sign, and a language.
_ENGLISH = re.compile(r"(?i)[0-9a-f]{1,2}09")  # Windows' ids of the kinds of English.

Value = float | datetime.date | datetime.time | datetime.timedelta


class _Unknown(Exception):
    """The format has a part that is not rendered here."""


def shown(value: Value, code: str) -> str | None:
    """None for a format such as a fraction, a condition or a date in another language."""
    sections = _SECTION.findall(code) or ["General"]
    try:
        if isinstance(value, datetime.date | datetime.time):
            return _date(value, _tokens(sections[0]))
        if isinstance(value, datetime.timedelta):
            return None
        # The sections are for positive numbers, negative ones and zero.
        if value < 0 and sections[1:]:
            return _number(-value, _tokens(sections[1]))
        text = _number(abs(value), _tokens(sections[2 if value == 0 and sections[2:] else 0]))
        return f"-{text}" if value < 0 else text
    except (_Unknown, decimal.InvalidOperation):
        return None


def plain(number: float) -> str:
    """With no format. A spreadsheet has no integers, and shows up to 15 digits."""
    return str(number).removesuffix(".0") if float(number).is_integer() else f"{number:.15g}"


def _tokens(section: str) -> list[str]:
    return [match[0] for match in _TOKEN.finditer(section)]


def _literal(token: str) -> str:
    if token[0] in '"\\':
        return token[1:].removesuffix('"') if token[0] == '"' else token[1:]
    if token[0] in "_*" or _COLOUR.fullmatch(token):  # Padding, for alignment.
        return ""
    if currency := _CURRENCY.fullmatch(token):
        return currency[1]
    if token[0] in "[#?" or (token[0].isascii() and token[0].isalnum()):
        raise _Unknown
    return token


def _number(number: float, tokens: list[str]) -> str:
    places = [i for i, x in enumerate(tokens) if x[0] in "#0?@" or x.lower() == "general"]
    if places[1:] or "." in tokens:
        raise _Unknown
    parts = (
        _digits(number, token, tokens.count("%")) if index in places else _literal(token)
        for index, token in enumerate(tokens)
    )
    return "".join(parts).strip()


def _digits(number: float, pattern: str, percents: int) -> str:
    if pattern.lower() in ("general", "@"):
        return plain(number)
    whole, point, fraction = pattern.partition(".")
    if whole.endswith(","):  # It counts in thousands.
        raise _Unknown
    exact = decimal.Decimal(f"{number:.15g}") * 100**percents
    rounded = exact.quantize(decimal.Decimal(10) ** -len(fraction), decimal.ROUND_HALF_UP)
    before, _, after = f"{rounded:f}".partition(".")
    before = before.lstrip("0").zfill(whole.count("0"))
    if "," in whole:
        before = re.sub(r"\B(?=(\d{3})+$)", ",", before)
    return before + point + after.rstrip("0").ljust(fraction.count("0"), "0")


def _date(value: datetime.date | datetime.time, tokens: list[str]) -> str:
    fields: dict[str, str] = {}
    codes = [token.lower() for token in tokens]
    languages = [found[2] for token in tokens if (found := _CURRENCY.fullmatch(token)) and found[2]]
    if any(x.upper() in ("F800", "F400") for x in languages):  # As the computer is set.
        raise _Unknown
    if isinstance(value, datetime.date):
        fields |= {"yy": f"{value.year % 100:02}", "yyyy": str(value.year)}
        fields |= _padded("m", value.month) | _padded("d", value.day)
        if all(map(_ENGLISH.fullmatch, languages)):
            month, day = _MONTHS[value.month - 1], _DAYS[value.weekday()]
            fields |= {"mmm": month[:3], "mmmm": month, "ddd": day[:3], "dddd": day}
    time = value if isinstance(value, datetime.datetime | datetime.time) else datetime.time()
    hour = (time.hour % 12 or 12) if "am/pm" in codes else time.hour
    fields |= _padded("h", hour) | _padded("s", time.second)
    fields["am/pm"] = "AM" if time.hour < 12 else "PM"

    parts = []
    for index, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        if code in ("m", "mm") and _means_minutes(codes, index):
            parts.append(_padded("m", time.minute)[code])
        else:
            parts.append(fields[code] if code in fields else _literal(token))
    return "".join(parts).strip()


def _padded(letter: str, number: int) -> dict[str, str]:
    return {letter: str(number), 2 * letter: f"{number:02}"}


def _means_minutes(codes: list[str], index: int) -> bool:
    """An `m` is the month, unless it follows the hours or comes before the seconds."""
    before = [code[0] for code in codes[:index] if code[0] in "ymdhs"]
    after = [code[0] for code in codes[index + 1 :] if code[0] in "ymdhs"]
    return before[-1:] == ["h"] or after[:1] == ["s"]
