"""The tags of template languages, which may stand anywhere: in text, in an attribute, in a tag."""

import re

from keras_xformer.documents.units import Kind, Unit


def nested(opening: str, closing: str, depth: int = 6) -> str:
    """A pattern for a pair of brackets and all that is inside, which may be further pairs."""
    inner = f"|{nested(opening, closing, depth - 1)}" if depth > 1 else ""
    return rf"\{opening}(?:[^\{opening}\{closing}\x00]++{inner})*+\{closing}"


def enclosed(opening: str, closing: str) -> str:
    """A pattern for all from one to the other.

    It gives up at the next opening, so a search takes linear time. It also gives up at the end of
    an element that shows or holds code, where a lone opening is common.
    """
    return rf"{opening}(?:(?!{opening}|</(?:code|kbd|pre|script|style)>)[^\x00])*?{closing}"


BRACES = nested("{", "}")
CODE_BLOCKS = ("comment", "highlight", "javascript", "schema", "stylesheet")  # Of Liquid, Django.
_DIRECTIVES = "case|else ?if|empty|extends|for|foreach|forelse|if|include|isset|section|switch"

TEMPLATE_TAG = "|".join(
    [
        r"<%--(?:(?!<%--)[^\x00])*?--%>|<%(?:(?!<%)[^\x00])*?%>",  # ERB, EJS, JSP and ASP.
        r"<\?(?:php\b|=)[^\x00]*?(?:\?>|(?![^\x00]))",  # A file may end inside PHP.
        r"<\?(?:(?!<\?)[^\x00])*?\?>",
        *(enclosed(rf"\{{%-?\s*{x}\b", rf"end{x}\s*-?%\}}") for x in CODE_BLOCKS),
        enclosed(r"\{\{", r"\}\}+"),  # Jinja, Liquid, Mustache, Go and Vue.
        enclosed(r"\{%", r"%\}"),
        enclosed(r"\{#\s", r"#\}"),
        enclosed(r"\{!!", r"!!\}"),  # Blade.
        enclosed(r"\[%[-\s]", r"%\]"),  # Template Toolkit.
        r"\{[#:/](?:if|else|each|await|then|catch)(?:[ ][^{}\x00]{0,500})?\}",  # Svelte.
        rf"</?[#@][A-Za-z](?:{nested('(', ')')}|[^<>()\x00]){{0,500}}+>",  # FreeMarker.
        # Blade, Razor, Angular and Velocity.
        rf"(?<!\w)(?:\}} ?)?[@#](?:{_DIRECTIVES}|set|unless|while|yield) ?{nested('(', ')')}"
        r"(?:\s?\{(?![{%]))?",
        rf"(?<!\w)(?:\}} ?)?[@#](?:else|end(?:{_DIRECTIVES}|unless|while)?)\b(?:\s?\{{(?![{{%]))?",
        r"\}\s{0,40}else\s{0,40}\{",
        r"(?m:^@(?:addTagHelper|inherits|inject|layout|model|page|using) [^\r\n\x00]*)",
        enclosed(r"@php\b", r"@endphp\b"),
        rf"(?<!\w)@(?:{BRACES}|{nested('(', ')')})",
    ]
)

_KEYWORD = r"\s*(?:if|els\w+|end|unless|for|while|case|when|range|with|define|block)\b"
_WRITES_A_VALUE = re.compile(
    rf"<%[=-](?!{_KEYWORD}|\s*\}})|<\?(?:=|php\s+(?:echo|print)\b)|\{{!!|@\("
    rf"|\{{\{{(?![-~]?(?:{_KEYWORD}|[<%]?\s*[#^/]))|\[%(?!-?(?i:{_KEYWORD}))"
)
_OPENS_A_BLOCK = re.compile(r"(?:\bdo|\||\{) ?-?%>$")


def template_unit(source: str) -> Unit:
    """A tag that writes a value is a word. No word may move across any other, such as an `if`."""
    is_value = _WRITES_A_VALUE.match(source) and not _OPENS_A_BLOCK.search(source)
    return Unit(Kind.KEPT if is_value else Kind.WALL, source)
