"""Worked examples of `translate_document`, and of its command."""

import shutil

import pytest
from stand_in_translators import StandIn, shouting
from support import TESTS, command

TRANSLATOR = TESTS / "golden/2/translator.onnx"


def by_table(table):
    return StandIn(table.__getitem__)


@pytest.mark.parametrize(
    ("text", "options", "sentences"),
    [
        ("Dr. Li came. It was 3.5 km!  Why?", {}, ["Dr. Li came.", "It was 3.5 km!", "Why?"]),
        (
            '"Go. Now." He left. "Why?" she said.',
            {},
            ['"Go.', 'Now."', "He left.", '"Why?" she said.'],
        ),
        ("Am 3. Mai kam er. Gut.", {"language": "de"}, ["Am 3. Mai kam er.", "Gut."]),
        ("猫でした。犬でした。", {}, ["猫でした。", "犬でした。"]),
        (
            "Title\nThe cat sat on\nthe mat with\nAnna.",
            {},
            ["Title", "The cat sat on the mat with Anna."],
        ),
        ("Milk\nEggs\n- tea\n- tea", {}, ["Milk", "Eggs", "tea"]),
        ("🎉 See (http://a.b/c_(d)), X1 and 50% of {n}.", {}, ["See (X3), X1 and 50% of X4."]),
        ("12\n\nhttp://a.b\n{n}", {}, []),
    ],
)
def test_what_the_model_is_given(text, options, sentences):
    (model := shouting()).translate_document(text, **options)
    assert model.seen == [sentences] * bool(sentences)


def test_tags_follow_their_words():
    model = by_table(
        {
            "I have read the red book X1 today.": "Ich habe heute das rote Buch X1 gelesen.",
            "red book": "rotes Buch.",
        }
    )
    result = model.translate_document("I have read the [red book](u) `a` today.", "markdown")
    assert result == "Ich habe heute das [rote Buch](u) `a` gelesen."


def test_a_sentence_is_translated_in_parts_if_a_stand_in_is_lost_or_moved(capsys):
    parts = {"Copy": "Kopiere.", "to": "nach"}
    for whole in ("Kopiere X1.", "Nach X2 kopiere X1.", "Kopiere X1 nach X2 X2."):
        model = by_table({"Copy X1 to X2.": whole, **parts})
        assert model.translate_document("Copy %s to %d.") == "Kopiere %s nach %d."
        assert "in parts, to keep their tags, placeholders or lines: 1." in capsys.readouterr().err


def test_a_paragraph_is_translated_though_its_line_breaks_move():
    model = by_table({"Run X1 in the old shell": "In der alten Shell X1 starten"})
    result = model.translate_document("Run `a` in\nthe old shell", "markdown")
    assert result == "In der alten\nShell `a` starten"


def test_a_translation_that_would_break_its_emphasis_is_made_again_in_parts():
    table = {'Say "yes" now': "Sagja jetzt", "yes": "ja", "Say": "Sag", "now": "jetzt"}
    model = StandIn(lambda text: table[text.strip('" ')])
    assert model.translate_document('Say "_yes_" now', "markdown") == 'Sag "_ja_" jetzt'
    model = by_table({"abcdef": "g", "ab": "h", "cd": "(i)", "ef": "j"})
    with pytest.raises(ValueError, match=r"'ab\*\*cd\*\*ef' would change its markup"):
        model.translate_document("ab**cd**ef", "markdown")


def test_a_sentence_for_which_the_model_writes_nothing_is_halved(capsys):
    model = StandIn(lambda text: "" if "Zork" in text else text.upper())
    assert model.translate_document("We all saw Zork at home.") == "WE ALL SAW Zork AT HOME."
    assert "that were copied: 1." in capsys.readouterr().err
    with pytest.raises(ValueError, match="wrote nothing for any text, such as 'The cat ran"):
        StandIn(lambda text: "").translate_document("The cat ran.")


CUES = """1
00:00:01,000 --> 00:00:02,000
<i>{}</i>

2
00:00:02,100 --> 00:00:03,000
<i>{}</i>

3
00:00:09,000 --> 00:00:10,000
{}
"""


@pytest.mark.parametrize(
    ("translation", "lines"),
    [
        ("Wir haben gestern die Katze gesehen", ["Wir haben gestern", "die Katze gesehen"]),
        ("きのう猫を見ました", ["きのう猫", "を見ました"]),
        ("Gesehen", ["Wir sahen", "die Katze"]),
    ],
)
def test_a_sentence_over_two_cues_and_a_pause(translation, lines):
    table = {"We saw all of the cat at home": translation, "and then": "und dann"}
    table |= {"We saw all of": "Wir sahen", "the cat at home": "die Katze"}
    source = CUES.format("We saw all of", "the cat at home", "and then")
    assert by_table(table).translate_document(source, "srt") == CUES.format(*lines, "und dann")


@pytest.mark.parametrize(
    ("format", "source", "expected"),
    [
        ("html", "<p>Hi!", "<p>1. &lt;b&gt;*a* &amp; &#123;b} 5%"),
        ("markdown", "Hi!", "1\\. \\<b\\>\\*a\\* & \\{b\\} 5%"),
        ("markdown", "---\ntitle: Hi!\n---\n`Hi!`", "---\ntitle: Hi!\n---\n`Hi!`"),
        ("po", '#, c-format\nmsgid "Hi!"\nmsgstr ""', 'msgstr "1. < b>*a* & (b) 5%%"'),
    ],
)
def test_what_the_model_writes_stays_text(format, source, expected):
    model = by_table({"Hi!": "1. <b>*a*\n\n& {b} 5%"})
    assert model.translate_document(source, format).endswith(expected)


def test_a_template_gets_its_plurals_and_a_charset(tmp_path):
    source = (
        'msgid ""\nmsgstr "Content-Type: text/plain; charset=CHARSET\\n"\n\n'
        'msgid "A door"\nmsgid_plural "%d doors"\nmsgstr[0] ""\nmsgstr[1] ""\nmsgstr[2] ""\n'
    )
    result = by_table({"A door": 'Eine "Tür"', "X1 doors": "X1 Türen"}).translate_document(
        source, "po"
    )
    assert "charset=UTF-8\\n" in result
    assert result.endswith('[0] "Eine \\"Tür\\""\nmsgstr[1] "%d Türen"\nmsgstr[2] "%d Türen"\n')
    (tmp_path / "a.po").write_text(source)
    with pytest.raises(
        ValueError, match="not valid PO"
    ):  # A text is never taken for a file's name.
        shouting().translate_document(str(tmp_path / "a.po"), "po")


def test_a_sentence_that_is_too_long_is_cut_at_its_pauses():
    text = "the big cat ran home, " * 300 + "a" * 900
    assert (model := shouting(max_length=80)).translate_document(text) == text.upper()
    assert all(x.endswith(",") for x in model.seen[0] if "aa" not in x)


@pytest.mark.parametrize(
    ("text", "format", "message"),
    [
        ("a", "docx", "must be one of text, markdown"),
        ("a\0", "text", "NUL"),
        ("a" * 20_000_001, "text", "may have 20,000,000"),
        ("The cat.", "srt", "not valid SRT"),
        ("WEBVTT\n\n00:01.000 --> later\nThe cat.", "vtt", "the times on line 3 are unreadable"),
        ('msgid "a"\nmsgstring', "po", "line 2"),
        ("<p>\n<script>a", "html", "never ends, on line 2"),
    ],
    ids=range(7),
)
def test_refusals(text, format, message):
    with pytest.raises(ValueError, match=message):
        shouting().translate_document(text, format)


def test_the_command(tmp_path):
    shutil.copy(TRANSLATOR, tmp_path / "m.onnx")
    page = '<meta charset="latin1">\r\n<p title="é">{}<br>{} <code>é</code>'
    (tmp_path / "a.HTM").write_bytes(page.format("red cat", "big dog").encode("cp1252"))

    def run(line):
        return command("translate", *line.split(), "--encoding", "cp1252", cwd=tmp_path)

    assert run("m.onnx a.HTM --output b.html --num-beams 2").returncode == 0
    written = (tmp_path / "b.html").read_bytes()
    assert written == page.format("rot Katze", "groß Hund").encode("utf-8-sig")
    (tmp_path / "notes").write_text("- red cat\n")
    assert run("m.onnx notes --format markdown").stdout == "- rot Katze\n"
    for line, message in {
        "m.onnx notes": "Give a --format",
        "m.onnx a.HTM --output a.HTM": "is the input a.HTM itself",
        "m.onnx a.HTM --output b.html --format srt": "not valid SRT",
        f"{TESTS}/golden/1/tagger.onnx a.HTM": "does not translate",
    }.items():
        result = run(line)
        assert result.returncode and message in result.stderr, result.stderr
    assert (tmp_path / "b.html").read_bytes() == written
