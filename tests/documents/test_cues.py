"""Subtitles whose cues overlap, roll up or time their words."""

import pytest
from stand_in_translators import reversing, shouting


def subtitles(*cues, format="srt"):
    """Each cue is its start, its end and its text, which may begin with settings and a `|`."""
    mark, blocks = "," if format == "srt" else ".", ["WEBVTT\n"] * (format == "vtt")
    for number, (start, end, text) in enumerate(cues, 1):
        times = " --> ".join(f"00:00:{x:06.3f}".replace(".", mark) for x in (start, end))
        settings, _, text = text.rpartition("|")
        blocks.append(f"{number}\n{times}{settings}\n{text}\n")
    return "\n".join(blocks)


@pytest.mark.parametrize(
    ("format", "line"),
    [
        ("vtt", "I<00:00:01.300><c> sold</c><00:00:01.700><c> my</c><00:00:02.000><c> car</c>"),
        ("vtt", "<00:01.000>I <00:01.300>sold <00:01.700>my <00:02.000>car"),
        ("vtt", "<c>I</c> <00:01.300><c.word>sold</c> <00:01.700><c.word>my</c> car"),
        ("srt", "{\\k20}I {\\kf30}sold {\\k20}my {\\k50}car"),
    ],
)
def test_a_line_with_word_times_is_translated_as_without_them(format, line):
    result = reversing().translate_document(subtitles((1, 4, line), format=format), format)
    assert result == subtitles((1, 4, "CAR MY SOLD I"), format=format)


def test_a_colour_outlasts_the_word_times():
    source = subtitles((1, 4, "<c.red>I<00:01.300><c> sold</c> it</c>"), format="vtt")
    assert "\n<c.red>IT SOLD I</c>\n" in reversing().translate_document(source, "vtt")


def test_captions_that_roll_up_are_read_once():
    def rolling(first, second):
        cues = (1, 2, f" \n{first}"), (2, 2.01, f"{first}\n "), (2.01, 4, f"{first}\n{second}")
        return subtitles(*cues, format="vtt")

    result = reversing().translate_document(rolling("we sold", "the car"), "vtt")
    assert result == rolling("CAR THE", "SOLD WE")


def test_a_forced_break_divides_a_sentence_as_a_line_end_does():
    result = reversing().translate_document(subtitles((1, 4, "we saw the\\Nold red house")), "srt")
    assert result == subtitles((1, 4, "HOUSE RED\\NOLD THE SAW WE"))


@pytest.mark.parametrize(
    ("format", "sign"),
    [("srt", "{\\an8}"), ("srt", "{\\fs9\\pos(1,2)}"), ("vtt", " line:0|"), ("vtt", " line:10%|")],
)
def test_the_dialogue_goes_on_under_a_sign(format, sign):
    def cues(first, name, second):
        return subtitles((1, 4, first), (1, 6, sign + name), (4.1, 6, second), format=format)

    result = reversing().translate_document(cues("we saw", "old station", "him go"), format)
    assert result == cues("GO HIM", "STATION OLD", "SAW WE")


@pytest.mark.parametrize(
    ("times", "sentences"),
    [
        ([(1, 4), (1, 6), (4.1, 6)], ["a", "b", "c"]),
        ([(0, 4), (2, 6), (4, 8)], ["a", "b", "c"]),
        ([(0, 9), (1, 2), (2, 3)], ["a", "b", "c"]),
        ([(0, 2.02), (2, 3), (3, 4)], ["a b c"]),
        ([(2, 3), (1, 2), (3, 4)], ["b a c"]),
    ],
)
def test_cues_that_overlap_stay_apart(times, sentences):
    source = subtitles(*((*time, text) for time, text in zip(times, "abc", strict=True)))
    assert (model := shouting()).translate_document(source, "srt") == source.upper()
    assert model.seen == [sentences]


@pytest.mark.parametrize(
    ("voice", "first", "second"), [("Anna", "CAR THE", "SOLD WE"), ("Bo", "SOLD WE", "CAR THE")]
)
def test_only_another_voice_ends_a_sentence(voice, first, second):
    def spoken(a, b):
        return subtitles((1, 2, f"<v Anna>{a}</v>"), (2, 3, f"<v {voice}>{b}</v>"), format="vtt")

    result = reversing().translate_document(spoken("we sold", "the car"), "vtt")
    assert result == spoken(first, second)
