"""The blocks that sites add to Markdown, and a CommonMark parser would take for text."""

import bisect
import itertools
import re
from collections import Counter

from keras_xformer.documents.markdown_extensions import CODE_COMPONENT, COMPONENT_TAG
from keras_xformer.documents.templates import BRACES, TEMPLATE_TAG, enclosed, nested

FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*\r?\n(?:\S|\s*[\w-]+ ?[:=]).*?\n(\1|\.\.\.)[ \t]*(\r?\n|$)", re.DOTALL
)

_REST_OF_BLOCK = r"(?:[^\n]|\n(?!\n))"
# Whole lines without text. They are read without their margins.
_WITHOUT_TEXT = re.compile(
    "(?:"
    + "|".join(
        [
            rf"\$\$(?:(?!\$\$){_REST_OF_BLOCK})*+\$\$",
            r"\\\[[ \t]*\n(?:(?!\\[\[\]])[^\0])*+\\\]",
            enclosed(r"\\begin\{(?:align|equation|gather)", r"\\end\{\w+\*?\}(?=\s*$)"),
            r":::.*|///(?: .*)?|;?-+8<-+ .*|\[TOC\]",  # Containers, snippets and contents.
            r"\*\[[^\]\n]{1,100}\] ?:.*",  # An abbreviation.
            # MDX's JavaScript.
            r"(?:import\s*[{*\"']|import [\w$]+(?:\s*,\s*[{*]| from\s*[\"'])|import type \{"
            r"|export (?:[{*]|default [\w({<]|(?:const|let|var) [\w$]+ ?[=:]|(?:const|let) [{\[]"
            r"|(?:async )?function\b.*\(|class \w.*\{))"
            rf"(?:{BRACES}|{nested('(', ')')}|{nested('[', ']')}|{_REST_OF_BLOCK})*+",
            rf"{CODE_COMPONENT}|(?P<tags>(?:{COMPONENT_TAG}[ \t]*)++)",
            r"\{\{[<%](?:(?!\}\}).)*\}\}",  # Hugo's.
            rf"(?P<code>(?>{TEMPLATE_TAG}|{BRACES}))",
        ]
    )
    + r")[ \t]*$",
    re.MULTILINE,
)
_MARGIN = re.compile(r"[ \t>]*")
_FENCE = re.compile(r"(?:[-+*] +|\d{1,9}[.)] +)*(`{3,}(?=[^`]*$)|~{3,})")
_ITEM_MARK = re.compile(r"\[\^[^\]\s]{1,100}\]:[ \t]*|:[ \t]+")  # A footnote's or a definition's.
_TITLE = re.compile(r"(?:!!!|\?\?\?\+?) ?\w|===[!+]{0,2} +\"")  # An admonition's or a tab's.
_END_TAG = re.compile(r"</([\w.]*)>")
_NO_TEXT, _ITEM = "___", "-   "


def as_commonmark(lines: list[str]) -> str:
    """The same lines for the parser, with each extension as the nearest block that it knows.

    What has an indented body becomes a list's item, and a line without text becomes a rule.
    The body of an MDX component loses its indentation, which would make it code.
    """
    margins = [_MARGIN.match(line)[0] for line in lines]  # type: ignore[index]
    for number in range(1, len(lines)):
        if lines[number].strip() == ">" and ">" not in margins[number - 1]:  # The end of a tag.
            margins[number] = margins[number].partition(">")[0]
    texts = [line[len(margin) :] for line, margin in zip(lines, margins, strict=True)]
    source, starts = "\n".join(texts), [0, *itertools.accumulate(len(x) + 1 for x in texts)]
    fences = [*(starts[i] for i, text in enumerate(texts) if _FENCE.match(text)), len(source)]
    components = _Components(set(_END_TAG.findall(source)))
    fence, done = "", 0
    for number, text in enumerate(texts):
        if number < done or not text:
            continue
        margins[number] = components.margin_for(margins[number])
        if fence:
            fence = "" if text.startswith(fence) and not text.strip(f"{fence} \t") else fence
            continue
        limit = fences[bisect.bisect_left(fences, starts[number])]
        found = _WITHOUT_TEXT.match(source, starts[number], limit)
        if found and found["tags"]:
            components.open(found["tags"], margins[number])
        components.close(found[0] if found else text)
        if opening := _FENCE.match(text):
            fence = opening[1]
        elif found and (not found["code"] or "\n" in found[0]):  # One line may be a table's row.
            done = number + found[0].count("\n") + 1
            for inside in range(number, done):
                margins[inside], texts[inside] = margins[number], _NO_TEXT
        elif _TITLE.match(text):
            texts[number] = _ITEM + _NO_TEXT
        elif mark := _ITEM_MARK.match(text):
            texts[number] = _ITEM + text[mark.end() :]
    return "\n".join(margin + text for margin, text in zip(margins, texts, strict=True))


class _Components:
    """Those that are open, and the margin of the outermost."""

    def __init__(self, ever_closed: set[str]) -> None:
        self._ever_closed, self._open, self._margin = ever_closed, Counter[str](), ""

    def open(self, tags: str, margin: str) -> None:
        if not self._open:
            self._margin = margin
        for tag in re.findall(COMPONENT_TAG, tags):
            name = re.split(r"[^\w.]", tag)[1]
            if name in self._ever_closed and not (tag.startswith("</") or tag.endswith("/>")):
                self._open[name] += 1

    def close(self, text: str) -> None:
        for name in _END_TAG.findall(text):
            self._open[name] -= 1
            if self._open[name] <= 0:
                del self._open[name]

    def margin_for(self, margin: str) -> str:
        if not margin.startswith(self._margin):
            self._open.clear()
        return self._margin + margin[len(self._margin) :].lstrip() if self._open else margin
