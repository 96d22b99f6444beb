"""CommonMark, with GitHub's tables and strikethrough.

The parser gives the lines of each block but no columns. So each line of a block's text is looked up
in its source line, and the parser's inline rules are wrapped to note where they match.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from keras_xformer._turns import take_turn
from keras_xformer.documents.anchors import with_anchors
from keras_xformer.documents.html import (
    add_tag,
    html_passage,
    opens_kept_element,
    unclosed_kept_element,
)
from keras_xformer.documents.markdown_blocks import FRONT_MATTER, as_commonmark
from keras_xformer.documents.markdown_extensions import (
    ATTRIBUTES,
    COMPONENT_TAG,
    abbreviations,
    extension_spans,
)
from keras_xformer.documents.templates import template_unit
from keras_xformer.documents.units import (
    LINE_END,
    Document,
    Kind,
    Passage,
    Unit,
    characters,
    escaped,
    footnote_mark,
    lines_with_ends,
    source_of,
    wall,
)

_DEEPEST = 100  # Lists in lists. A quote counts half.

_ACTIVE = re.compile(r"[\\`*_\[\]<>|~#{}$]|&(?=#?\w*(;|$))|:(?=//)|(?<=www)\.|(?<=\w)@")
_OPENS_BLOCK = re.compile(r"^(\d{0,9})((?<=\d)[.)](?= |$)|(?<!\d)(?:[-+=:]|[!?](?=[!?]{2})))")

_RULES: dict[str, Callable[[StateInline, bool], bool]] = {
    "newline": rules_inline.newline,
    "escape": rules_inline.escape,
    "backticks": rules_inline.backtick,
    "strikethrough": rules_inline.strikethrough.tokenize,
    "emphasis": rules_inline.emphasis.tokenize,
    "link": rules_inline.link,
    "image": rules_inline.image,
    "autolink": rules_inline.autolink,
    "html_inline": rules_inline.html_inline,
    "entity": rules_inline.entity,
}


def _new_parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    parser.block.ruler.before("table", "turn", _taking_turn)
    parser.inline.ruler.before("text", "turn", _taking_turn)
    return parser


def _taking_turn(*_: Any) -> bool:
    """A rule that matches nothing. Through it a server can pause or stop a long parse."""
    take_turn()
    return False


@functools.cache
def _parsers() -> tuple[MarkdownIt, MarkdownIt, MarkdownIt]:
    """One for blocks alone, one that notes where inline markup is, and a plain one."""
    noting = _new_parser().disable("fragments_join")
    for name, rule in _RULES.items():
        noting.inline.ruler.at(name, functools.partial(_noting, name, rule))
    blocks = _new_parser().disable("inline")
    blocks.options["maxNesting"] = 2 * _DEEPEST + 1  # It skips what is deeper.
    return blocks, noting, _new_parser()


def _noting(name: str, rule: Any, state: StateInline, silent: bool) -> bool:
    """Run a rule, and note its span and its tokens. An image's text has a state of its own."""
    start, earlier = state.pos, len(state.tokens) + bool(state.pending)
    is_outermost = not silent and state.tokens is state.env["tokens"]
    if is_outermost and name == "link" and state.src[start] == "[":
        label_end = state.md.helpers.parseLinkLabel(state, start, True)
    if not rule(state, silent):
        return False
    if is_outermost and name == "link":
        if state.src[label_end : state.pos] in ("]", "][]"):  # Its text is its reference too.
            state.env["spans"].append(("reference", start, state.pos, []))
        else:
            state.env["spans"].append(("open", start, start + 1, []))
            state.env["spans"].append(("close", label_end, state.pos, []))
    elif is_outermost:
        tokens = state.tokens[earlier:] if name != "newline" else state.tokens[-1:]
        state.env["spans"].append((name, start, state.pos, tokens))
    return True


def read_markdown(source: str) -> Document:
    front = FRONT_MATTER.match(source)
    head, source = (front[0], source[front.end() :]) if front else ("", source)
    lines, first_line = lines_with_ends(source), len(lines_with_ends(head))
    starts = [0, *itertools.accumulate(len(line + end) for line, end in lines)]
    environment: dict[str, Any] = {}
    tokens = _parsers()[0].parse(as_commonmark([line for line, _ in lines]), environment)
    references = {"references": environment.get("references", {})}
    kept_words, headings = abbreviations(source), list[int]()
    passages, done, cell_end = [Passage([wall(head)])], 0, 0
    kept_until, unclosed = 0, set[str]()
    for parent, token in itertools.pairwise([Token("", "", 0), *tokens]):
        if token.map and token.nesting > 0 and token.level >= 2 * _DEEPEST and token.tag != "p":
            line = first_line + token.map[0]
            raise ValueError(f"Line {line:,} is nested in more than {_DEEPEST} lists or quotes.")
        if not (token.map and token.type in ("inline", "html_block") and token.content.strip()):
            continue
        if parent.type in ("th_open", "td_open"):
            parts = [token.content.replace("|", "\\|")]
            row = token.map[0]
            offsets = [source.find(parts[0], max(cell_end, starts[row]), starts[row + 1])]
            cell_end = offsets[0] + len(parts[0])
        else:
            parts, offsets = _located(token.content, token.map[0], lines, starts)
        if min(offsets) < max(done, kept_until):
            continue
        end = offsets[-1] + len(parts[-1])
        if token.type == "html_block":
            block = source[offsets[0] : end]
            quotes = source.count(">", starts[token.map[0]], offsets[0])
            try:
                passage, opened = _html_block(block, quotes)
            except ValueError:
                line = first_line + token.map[0]
                raise ValueError(f"The HTML that begins on line {line:,} cannot be read.") from None
            if opened:  # Blank lines cut an element into several blocks.
                kept_until = _element_end(source, opened[0], offsets[0] + opened[1], unclosed)
        else:
            is_block = parent.type == "paragraph_open" or len(parts) > 1
            passage = _inline(source, parts, offsets, references, kept_words, is_block)
        passages += [Passage([wall(source[done : offsets[0]])]), passage]
        done = end
        if parent.type == "heading_open":
            headings.append(len(passages) - 1)

    def assemble(sources: list[str]) -> str:
        def titles() -> tuple[list[str], list[str]]:
            before = [_title(source_of(passages[i].units), references) for i in headings]
            return before, [_title(sources[i], references) for i in headings]

        return with_anchors(sources, headings, titles)

    return Document([*passages, Passage([wall(source[done:])])], assemble)


def _located(
    content: str, first: int, lines: list[tuple[str, str]], starts: list[int]
) -> tuple[list[str], list[int]]:
    """The lines of a block's text, and where each begins in the source."""
    parts, offsets = [], []
    for number, part in enumerate(content.rstrip("\n").split("\n"), first):
        line, part = lines[number][0], part.lstrip(" \t")
        # A line that `as_commonmark` rewrote may still have been read as part of this block.
        parts.append(part if part in line else line.lstrip(" \t>"))
        offsets.append(starts[number] + line.rindex(parts[-1]))
    return parts, offsets


def _title(source: str, references: dict[str, Any]) -> str:
    """What a heading shows."""
    (token,) = _parsers()[2].parseInline(re.sub(ATTRIBUTES, "", source).strip(), dict(references))
    return "".join(x.content for x in token.children or [] if x.type in ("text", "code_inline"))


def _element_end(source: str, tag: str, start: int, unclosed: set[str]) -> int:
    """Where its end tag is, or 0. A tag that has none is noted, and not looked for again."""
    if tag not in unclosed:
        depth = 0
        for found in re.compile(rf"<(/?){re.escape(tag)}[\s>]", re.I).finditer(source, start):
            depth += -1 if found[1] else 1
            if not depth:
                return found.start()
    unclosed.add(tag)
    return 0


def _html_block(source: str, quotes: int) -> tuple[Passage, tuple[str, int] | None]:
    """Its passage, and the name and the start of a kept element that it leaves open.

    The marks of the `quotes` around it are read as spaces.
    """
    margin = rf"(?<=[\r\n])(?:[ \t]*>){{0,{quotes}}}"
    text = re.sub(margin, lambda found: " " * len(found[0]), source)
    try:
        passage, opened = html_passage(text), unclosed_kept_element(text)
    except ValueError:  # A blank line has cut a script or a tag, so the text ends before that.
        script = [*re.finditer(r"<(script|style)\b", text, re.IGNORECASE)][-1:]
        is_script = script and f"</{script[0][1]}" not in text[script[0].end() :]
        cut = script[0].start() if is_script else text.rfind("<")
        passage, opened = html_passage(text[:cut]), (script[0][1], cut) if is_script else None
        passage.units.append(wall(text[cut:]))
    ends = itertools.pairwise([0, *itertools.accumulate(len(x.source) for x in passage.units)])
    units = [x._replace(source=source[a:b]) for x, (a, b) in zip(passage.units, ends, strict=True)]
    return passage._replace(units=units), opened


def _inline(
    source: str,
    parts: list[str],
    offsets: list[int],
    references: dict[str, Any],
    kept_words: set[str],
    is_block: bool,
) -> Passage:
    """`parts` are the lines of a block's text, which begin at `offsets` in the source."""
    content = "\n".join(parts)
    # The line end in the content stands for all that is between two lines in the source.
    places = [
        offset + column
        for part, offset in zip(parts, offsets, strict=True)
        for column in range(len(part) + 1)
    ]
    units: list[Unit] = []
    done, kept_until, depth = 0, None, 0
    closed = set(re.findall(r"</([\w.]*)>", content))
    for name, start, end, tokens in _spans(content, references, kept_words):
        if start < done:
            continue
        units += characters(content[done:start])
        part, done = source[places[start] : places[end]], end
        if kept_until is not None:
            units.append(Unit(Kind.KEPT, part))
        elif name in ("html_inline", "component") and re.fullmatch(COMPONENT_TAG, part):
            _add_component(units, part, closed)
        elif name == "attributes":
            _add_attributes(units, part, end == len(content))
        else:
            _add_markup(units, name, part, tokens)
        if name == "html_inline" and kept_until is None and (tag := opens_kept_element(part)):
            kept_until, depth = (tag, len(units) - 1), 1
        elif kept_until and (like := re.match(rf"<(/?){kept_until[0]}[\s>]", part, re.I)):
            depth += -1 if like[1] else 1
            if not depth:
                units[kept_until[1] :] = [Unit(Kind.KEPT, source_of(units[kept_until[1] :]))]
                kept_until = None
    units += characters(content[done:])

    def structure(source: str) -> list[Any]:
        text = re.sub(f"(?:{LINE_END})[ \t>]*", "\n", source)
        parse = _parsers()[2].parse if is_block else _parsers()[2].parseInline
        return list(_structure(parse(text, dict(references))))

    return Passage(units, _escape, lambda new: structure(new) == structure(source_of(units)))


def _spans(
    content: str, references: dict[str, Any], kept_words: set[str]
) -> list[tuple[str, int, int, list[Token]]]:
    """Each piece of inline markup: its rule's name, its start and end, and its tokens."""
    parser = _parsers()[1]
    environment: dict[str, Any] = references | {"spans": [], "tokens": []}
    parser.inline.parse(content, parser, environment, environment["tokens"])
    spans = environment["spans"]
    starts = {start for name, start, *_ in spans if name == "open"}
    spans += [(*x, []) for x in extension_spans(content, kept_words) if x[1] not in starts]
    return sorted(spans, key=lambda span: (span[1], -span[2]))


def _add_component(units: list[Unit], source: str, closed: set[str]) -> None:
    """`closed` are the names that have an end tag in this block."""
    begins_line = not units or units[-1].kind in (Kind.BREAK, Kind.WALL)
    if source.endswith("/>") and source != "</>":
        units.append(Unit(Kind.KEPT, source))
    elif source.startswith("</"):
        units.append(Unit(Kind.CLOSE, source))
    elif re.split(r"[^\w.]", source)[1] in closed:
        units += [wall("")] * begins_line + [Unit(Kind.OPEN, source)]
    else:
        units.append(Unit(Kind.WALL if begins_line else Kind.KEPT, source))


def _add_attributes(units: list[Unit], source: str, ends_block: bool) -> None:
    """They must stay against their link, or at the end of their heading or paragraph."""
    if units and units[-1].kind is Kind.CLOSE:
        units[-1] = Unit(Kind.CLOSE, units[-1].source + source)
    else:
        units.append(Unit(Kind.WALL if ends_block else Kind.KEPT, source))


def _add_markup(units: list[Unit], name: str, source: str, tokens: list[Token]) -> None:
    kinds = {token.type for token in tokens}
    if name == "html_inline":
        add_tag(units, source)
    elif "hardbreak" in kinds:
        while units and units[-1].source == " ":
            source = units.pop().source + source
        units.append(wall(source))
    elif name == "newline":
        while units and units[-1].source == " ":
            source = units.pop().source + source
        units.append(Unit(Kind.BREAK, source, " "))
    elif name in ("escape", "entity") and tokens:
        text = tokens[-1].content
        units += characters(source) if text == source else [escaped(source, text)]
    elif name in ("emphasis", "strikethrough"):
        units += _delimiters(source[0], tokens)
    elif name in ("open", "close"):
        units.append(Unit(Kind.OPEN if name == "open" else Kind.CLOSE, source))
    elif name == "template":
        units.append(template_unit(source))
    elif name == "footnote":
        units.append(footnote_mark(source))
    elif name == "backticks" and "code_inline" not in kinds:
        units.append(Unit(Kind.SYMBOL, source))
    else:
        units.append(Unit(Kind.KEPT, source))


def _delimiters(marker: str, tokens: list[Token]) -> Iterator[Unit]:
    """By now the parser has paired them. Of the two tokens of `**`, it has emptied one."""
    for token in tokens:
        if token.nesting:
            yield Unit(Kind.OPEN if token.nesting > 0 else Kind.CLOSE, token.markup)
        else:
            yield from characters(marker * len(token.content))


def _structure(tokens: list[Token]) -> Iterator[Any]:
    for token in tokens:
        if token.type == "inline":
            yield from _structure(token.children or [])
        elif token.type not in ("text", "softbreak"):  # A line may now end after another word.
            yield token.type, token.content, token.attrs


def _escape(text: str, before: str, after: str) -> str:
    text = _ACTIVE.sub(r"\\\g<0>", text)
    if not before or re.search("[\r\n]", before):
        text = _OPENS_BLOCK.sub(r"\1\\\2", text)
    if before.endswith("]") and text.startswith(("(", ":")):
        text = f"\\{text}"
    if after.startswith("[") and text.endswith("!"):
        text = f"{text[:-1]}\\!"
    return text
