"""Text that a terminal shows, and does not obey."""

import re

# All control characters but tabs and line ends.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def escaped(text: str) -> str:
    """With its control characters written as Python writes them. Tabs and line ends stay."""
    return _CONTROLS.sub(lambda x: ascii(x[0])[1:-1], text)


def printable(text: str) -> str:
    """As one cell of a line, with its tabs and line breaks written as escapes too."""
    return re.sub(r"[\t\n\r\u2028\u2029]", lambda x: ascii(x[0])[1:-1], escaped(text))
