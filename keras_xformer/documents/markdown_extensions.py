"""What sites add to Markdown, and a CommonMark parser would take for text."""

import re
from collections.abc import Iterator

FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*\r?\n(?:\S|\s*[\w-]+ ?[:=]).*?\n(\1|\.\.\.)[ \t]*(\r?\n|$)", re.DOTALL
)

_INLINE = re.compile(
    "|".join(
        [
            r"\A\[[ xX]\](?= )|\A\[![A-Za-z]{1,20}\]",  # A task's box, and an alert.
            r"\[\^[^\]\s]{1,100}\]:?|\[\[[^\[\]\n]{1,200}\]\]",  # A footnote, and a wiki's link.
            r"\$\$[^$]{1,2000}\$\$|\$(?=[^\s$])[^$\n]{1,200}(?<=\S)\$(?!\d)",  # As Pandoc reads it.
            r"\{\{.{0,200}?\}\}|\{%.{0,200}?%\}",
            r"(?P<url>https?://[^\s<>()\[\]`|]{0,2000}[A-Za-z0-9/])",
        ]
    )
)

_MARGIN = re.compile(r"[ \t>]*")
_ITEM_MARK = re.compile(r"\[\^[^\]\s]{1,100}\]:[ \t]*|:[ \t]+")  # A footnote's or a definition's.
_ADMONITION = re.compile(r"(?:!!!|\?\?\?\+?) \w")
_NO_TEXT, _ITEM = "<!---->", "-   "


def kept_spans(content: str) -> Iterator[tuple[int, int]]:
    """Those of a block's text. A bare URL is among them if part of it could pass for emphasis."""
    for found in _INLINE.finditer(content):
        url, following = found["url"], content[found.end() : found.end() + 1]
        if not url or (re.search("[_*~]", url) and following != "("):
            yield found.span()


def as_commonmark(lines: list[str]) -> str:
    """The same lines for the parser, with each extension as the nearest block that it knows.

    What has an indented body becomes a list's item, and a line without text becomes a comment.
    """
    margins = [_MARGIN.match(line)[0] for line in lines]  # type: ignore[index]
    texts = [line[len(margin) :] for line, margin in zip(lines, margins, strict=True)]
    maths_start = None
    for number, text in enumerate(texts):
        if not text.strip() or text.startswith(("```", "~~~")):
            maths_start = None
        elif maths_start is not None and text.rstrip().endswith("$$"):
            for inside in range(maths_start, number + 1):
                margins[inside], texts[inside] = margins[maths_start], _NO_TEXT
            maths_start = None
        elif text.startswith("$$") and text.count("$$") == 1:
            maths_start = number
        elif text.startswith(":::"):
            texts[number] = _NO_TEXT
        elif _ADMONITION.match(text):
            texts[number] = _ITEM + _NO_TEXT
        elif mark := _ITEM_MARK.match(text):
            texts[number] = _ITEM + text[mark.end() :]
    return "\n".join(margin + text for margin, text in zip(margins, texts, strict=True))
