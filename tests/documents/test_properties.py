"""Random documents of each format, read back by parsers that are independent of ours."""

import random
import re
import string
from html.parser import HTMLParser

import polib
import pysubs2
import pytest
from markdown_it import MarkdownIt
from stand_in_translators import copying, garbling, shouting

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
SEEDS = range(40)
WORDS = "the red cat and a big dog ran home over small hills Anna Paris".split()
ANYWHERE = [
    "https://a.example/p?lang=en",
    "me@a.example",
    "Łódź",
    "👩\u200d👧",
    "snake_case",
    "12:30:05",
]
PLACEHOLDERS = ["{name}", "{0:>5}", "%s", "%(count)d", "%1$s", "${HOME}", "{{ user.id }}"]


class Writer:
    """`spans` lists what must survive, in order."""

    def __init__(self, seed, spans, tags):
        self.draw, self.choices, self.tags, self.spans = random.Random(seed), spans, tags, []

    def words(self, depth=0, gap=" "):
        draw, parts = self.draw, [self.draw.choice(WORDS)]
        for _ in range(draw.randint(0, 7 if depth == 0 else 2)):
            parts.append(draw.choice([" ", " ", " ", gap]))
            if (chance := draw.random()) < 0.2:
                self.spans.append(draw.choice(self.choices))
                parts.append(f"{self.spans[-1]} ")
            elif chance < 0.4 and self.tags[depth:]:
                opening, closing = draw.choice(self.tags[depth])
                parts.append(f"{opening}{self.words(depth + 1, gap)}{closing} ")
            parts.append(draw.choice(WORDS))
        return "".join(parts)

    def text(self, gap=" "):
        count = self.draw.randint(1, 3)
        return " ".join(f"The {self.words(0, gap)}{self.draw.choice('.?!')}" for _ in range(count))

    def some(self, *makers):
        return [self.draw.choice(makers)() for _ in range(self.draw.randint(2, 6))]


def plain(seed):
    w = Writer(seed, [*ANYWHERE, *PLACEHOLDERS, "<i>", "`a  b`", "/usr/bin/env"], [])
    blocks = w.some(lambda: w.text("\n"), lambda: f" - {w.text()}\n 2. {w.text()}\t{w.text()}  ")
    return "\n\n".join(blocks), w.spans


def markdown(seed):
    spans = [*ANYWHERE, "{name}", "`a *b*  c`", "![alt](i.png)", "<https://b.example>", "[ref]"]
    tags = [[("[", '](u "t")'), ("[", "][ref]"), ("<b>", "</b>")], [("**", "**"), ("~~", "~~")]]
    w = Writer(seed, [*spans, "<kbd>the key</kbd>"], [*tags, [("_", "_")]])
    blocks = w.some(
        lambda: w.text("\n"),
        lambda: f"## {w.words()} ##",
        lambda: f"{w.words()}\n===",
        lambda: "> 1. " + w.text("\n>    ") + "  \n>    " + w.text(),
        lambda: f"- [x] {w.text()}\n  * {w.text()} &amp; \\* 2 * 3",
        lambda: f"| {w.words()} | a \\| b |\n|---|:-:|\n| {w.text()} | {w.words()} |",
        lambda: "```py\nprint('the cat')\n```\n\n    the dog",
        lambda: '<div class="a">\nthe cat <i>ran</i>\n</div>',
    )
    return "\n\n".join([*blocks, "[ref]: http://r.example\n"]), w.spans


def html(seed):
    spans = [*ANYWHERE, "{name}", "<code>the <b>cat</b></code>", "<img alt='a > b'>", "<!-- c -->"]
    tags = [[('<a\n href="?a&amp;b">', "</a>"), ("<B>", "</B>")], [("<em>", "</em>")]]
    w = Writer(seed, [*spans, "<span translate=no>red cat</span>"], tags)
    blocks = w.some(
        lambda: "<p>" + w.text("\n   "),
        lambda: f"<ul><li>{w.words()}<li>{w.text()} &lt;3 &amp; more<br>{w.words()}</ul>",
        lambda: "<script>if (a<b) say('the <p>cat')</script><pre>the  dog</pre>",
    )
    return "<!DOCTYPE html>\n<title>The cat</title>\n" + "\n".join(blocks), w.spans


def subtitles(seed, is_vtt=False):
    w = Writer(seed, [*ANYWHERE, "{name}", "♪"], [[("<i>", "</i>")]])
    position = "<v Anna>" if is_vtt else "{\\an8}"
    texts = w.some(
        lambda: w.words(0, "\n"),
        lambda: w.text("\n"),
        lambda: f"- {w.text()}\n- {w.text()}",
        lambda: f"{position}<b>{w.words(1)}</b>",
    )
    mark, settings = (".", " align:start") if is_vtt else (",", "")
    cues = [
        f"{i}\n00:00:{i:02}{mark}100 --> 00:00:{i:02}{mark}900{settings}\n{text}\n"
        for i, text in enumerate(texts, 1)
    ]
    return "\n".join(["WEBVTT\n", "NOTE the cat\n"] * is_vtt + cues), w.spans


def po(seed):
    w = Writer(seed, [*ANYWHERE, *PLACEHOLDERS, "<b>", "%%"], [])
    entries = w.some(
        lambda: f'#: a.py:1\n#, python-format\nmsgid ""\n"{w.text()}\\n"\nmsgstr ""',
        lambda: f'msgctxt "c"\nmsgid "\\"{w.words()}\\""\nmsgstr ""',
        lambda: f'msgid "{w.words()}"\nmsgid_plural "{w.words()}"\nmsgstr[0] ""\nmsgstr[1] ""',
        lambda: 'msgid "the cat"\nmsgstr "die Katze"\n\n#~ msgid "old"\n#~ msgstr ""',
    )
    header = 'msgid ""\nmsgstr ""\n"Content-Type: text/plain; charset=UTF-8\\n"'
    return "\n\n".join([header, *entries]) + "\n", w.spans


class Tags(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.found = []
        self.feed(source)
        self.close()

    def handle_starttag(self, tag, attrs):
        self.found.append((tag, attrs))

    def handle_endtag(self, tag):
        self.found.append(tag)

    handle_comment = handle_decl = handle_endtag


def markdown_structure(source):
    page = MARKDOWN.render(source)
    return Tags(page).found, re.findall("<code.*?</code>", page, re.DOTALL)


def subtitle_structure(source):
    events = pysubs2.SSAFile.from_string(source, keep_html_tags=True)
    tags = [re.findall(r"<.*?>|\{\\.*?\}|\\N", x.text) for x in events]
    return [(x.start, x.end, bool(x.plaintext.strip())) for x in events], tags, source.count("-->")


def placeholders(text):
    """What would make `%` or `format` fail, or a page see a tag."""
    fields = [x[1:3] for x in string.Formatter().parse(text) if x[1] is not None]
    return fields, re.findall(r"%[^\s%]+?[sd]|%[sd]|</?[a-z]+>", text.replace("%%", ""))


def po_forms(source):
    """What gettext would show."""
    for x in polib.pofile(source):
        yield x.msgstr or x.msgstr_plural.get(0) or x.msgid
        yield x.msgstr_plural.get(1) or x.msgid_plural


def po_structure(source):
    ids = [
        (x.msgctxt, x.msgid, {*x.flags} - {"fuzzy"}, x.occurrences) for x in polib.pofile(source)
    ]
    return ids, [(placeholders(x), x.count("\n")) for x in po_forms(source)]


CASES = {
    "text": (plain, lambda x: re.findall(r"^ - |^ 2\. |\t|\r?\n", x, re.MULTILINE)),
    "markdown": (markdown, markdown_structure),
    "html": (html, lambda source: Tags(source).found),
    "srt": (subtitles, subtitle_structure),
    "vtt": (lambda seed: subtitles(seed, is_vtt=True), subtitle_structure),
    "po": (po, po_structure),
}


def documents(format):
    for seed in SEEDS:
        source, spans = CASES[format][0](seed)
        yield seed, source.replace("\n", "\r\n") if seed % 3 == 0 else source, spans


def check(format, source, spans, result):
    assert CASES[format][1](result) == CASES[format][1](source), result
    shown = " ".join(po_forms(result)) if format == "po" else result
    for span in spans:
        assert span in shown, result
        shown = shown.partition(span)[2]


@pytest.mark.parametrize("format", CASES)
def test_a_model_that_copies_changes_nothing(format):
    for _, source, _ in documents(format):
        assert (model := copying()).translate_document(source, format) == source
        assert model.seen or format in ("markdown", "po")


@pytest.mark.parametrize("format", CASES)
def test_a_model_that_garbles_breaks_nothing(format):
    changed = 0
    for seed, source, spans in documents(format):
        result = garbling(seed).translate_document(source, format)
        check(format, source, spans, result)
        changed += result != source
    assert changed > 0.9 * len(SEEDS)


@pytest.mark.parametrize("format", CASES)
def test_with_a_faithful_model_every_word_is_translated_in_its_place(format, capsys):
    for _, source, spans in documents(format):
        result = shouting().translate_document(source, format)
        check(format, source, spans, result)
        if format == "po":
            source, result = (" ".join(po_forms(x)) for x in (source, result))
        if format == "markdown":  # There are several ways to escape a character.
            source, result = map(MARKDOWN.render, (source, result))
        assert result.lower() == source.lower()
        assert not re.search(r"\b(small|hills|home|over|big)\b", result)
    assert capsys.readouterr().err == ""
