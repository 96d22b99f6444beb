"""One name for a label that a file spells in several ways."""

import logging
import re
import unicodedata
from collections import Counter

_DECIMAL = re.compile(r"[-+]?\d+[.,]\d+(e[-+]\d+)?", re.IGNORECASE)
_WHOLE = re.compile(r"[-+]?\d+([.,]0{1,2}|(\.\d+)?e[-+]\d+)", re.IGNORECASE)
_SHORT = 2  # In so few letters, as in a and A or Co and CO, case may be all that counts.

_log = logging.getLogger(__name__)


def usual_spellings(counts: Counter[str], path: object) -> dict[str, str]:
    """For each label that needs it, the name of its class. It tells the user of those it joins."""
    names = _whole_numbers(counts)
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda x: (_is_ornate(x), -counts[x])):
        name = names.get(label, label)
        names[label] = usual.setdefault(_comparable(name), name)
    if joined := [f"{a!r:.40} as {b!r:.40}" for a, b in names.items() if a != b and b in counts]:
        more = ", ..." if joined[5:] else ""
        _log.info(f"{path} spells labels in several ways. Read {', '.join(joined[:5])}{more}.")
    return {label: name for label, name in names.items() if label != name}


def _whole_numbers(labels: Counter[str]) -> dict[str, str]:
    """1 for 1.0, which pandas writes once a cell was empty. Beside 1.5, it needs a 1 to join."""
    numbers = {x: float(x.replace(",", ".")) for x in labels if _WHOLE.fullmatch(x)}
    whole = {label: str(int(number)) for label, number in numbers.items() if number.is_integer()}
    if any(_DECIMAL.fullmatch(label) for label in labels if label not in whole):
        return {label: name for label, name in whole.items() if name in labels}
    return whole


def _is_ornate(label: str) -> bool:
    return label.endswith(".") or not unicodedata.is_normalized("NFKC", label)


def _comparable(label: str) -> str:
    label = " ".join(unicodedata.normalize("NFKC", label).split())
    return label.casefold().removesuffix(".") if len(label) > _SHORT else label
