"""What sites add to Markdown's text, and a CommonMark parser would not know."""

import re
from collections.abc import Container, Iterator

from keras_xformer.documents.formulas import LATEX
from keras_xformer.documents.templates import BRACES, TEMPLATE_TAG

# A tag of MDX, or one whose body MkDocs reads as Markdown.
COMPONENT_TAG = (
    r"</?(?:[A-Z](?=\w*[a-z])[\w.]*+|[a-z]\w*+(?=[^<>]{0,500}(?:=\{|\smarkdown\b))|(?=>))"
    rf"(?:\s(?:\"[^\"]*\"|'[^']*'|{BRACES}|[^<>{{}}\"'])*+|/)?>"
)
_CODE_NAME = r"(?:Code|CodeBlock|Pre|Script|Style)"
CODE_COMPONENT = rf"<{_CODE_NAME}[\s>](?:(?!</?{_CODE_NAME}[\s>])[^\0])*+</{_CODE_NAME}>"
# Such as {#id} and { .button }, which belong to what they follow.
ATTRIBUTES = r"\\?\{(?::|[ ]?[#.][\w-]|[ ]?[\w-]{1,40}=|/\* #)[^{}\n]{0,200}\}"

_ABBREVIATION = re.compile(r"^[ \t>]*\*\[([^\]\n]{1,100})\] ?:", re.MULTILINE)
_INLINE = re.compile(
    "|".join(
        [
            r"\A\[[ xX]\](?= )|\A\[![A-Za-z]{1,20}\][-+]?",  # A task's box, and an alert.
            r"(?P<footnote>\[\^[^\]\s]{1,100}\])",
            r"!?\[\[[^\[\]\n]{1,200}\]\]|\[-?@[^\[\]\n]{1,200}\]",  # A wiki's link, and a citation.
            r"(?<![\w\]])\[(?P<label>[^\[\]]{1,200})\]\[[^\[\]\n]{0,200}\]",  # Defined elsewhere.
            r"(?<![\w=^])(?P<sign>==|\^\^)(?P<marked>[^\s=^][^=^]{0,500})(?<=\S)(?P=sign)",
            r"\+\+[\w\"-]{1,40}(?:\+[\w\"-]{1,40}){0,9}\+\+",  # Keys.
            r"\$(?=[^\s$])[^$\n]{1,200}(?<=\S)\$(?!\d)",  # As Pandoc reads it.
            f"(?P<latex>{LATEX})",
            f"(?P<template>{TEMPLATE_TAG})",
            f"(?P<attributes>{ATTRIBUTES})",
            f"{BRACES}|{CODE_COMPONENT}",
            f"(?P<component>{COMPONENT_TAG})",
            r"(?P<url>https?://[^\s<>()\[\]`|]{0,2000}[A-Za-z0-9/])",
        ]
    )
)
_ESCAPED_PROSE = re.compile(r"\\[(\[](?=.*[A-Za-z]{3})[^\\^_=]*\\[)\]]", re.DOTALL)


def abbreviations(source: str) -> set[str]:
    """Those that the document defines. A translated one would lose its explanation."""
    return set(_ABBREVIATION.findall(source))


def extension_spans(content: str, kept_words: Container[str]) -> Iterator[tuple[str, int, int]]:
    """The name, the start and the end of each in a block's text."""
    for found in _INLINE.finditer(content):
        name, following = found.lastgroup or "kept", content[found.end() : found.end() + 1]
        if name in ("label", "marked"):
            yield "open", found.start(), found.start(name)
            yield "close", found.end(name), found.end()
        elif name == "url":  # Only if part of it could pass for emphasis.
            if re.search("[_*~]", found[0]) and following != "(":
                yield "kept", *found.span()
        elif name != "latex" or not _ESCAPED_PROSE.fullmatch(found[0]):
            yield name, *found.span()
    for found in re.finditer(r"\w+(?:[./-]\w+)*" if kept_words else "(?!)", content):
        if found[0] in kept_words:
            yield "kept", *found.span()
