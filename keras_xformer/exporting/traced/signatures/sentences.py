"""What a translator's text methods do around the search, as far as a graph can.

Sentences are found by rules that suit English and languages like it. A sentence with what the
vocabulary lacks is translated in parts, as the text methods do when a stand-in is lost.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_text

from keras_xformer.backend import Tensor
from keras_xformer.documents.protecting import CODE
from keras_xformer.documents.sentences import ABBREVIATIONS, AFTER_WORD
from keras_xformer.exporting.traced.signatures.base import Tensors
from keras_xformer.inputs.subwords import LETTER, SPACES
from keras_xformer.tasks.translating import INSTRUCTION

Search = Callable[[Tensor, Tensors], Tensors]  # From strings and options to `text` and `scores`.

# RE2 cannot look around. So cuts, and places that are none, are marked by unassigned characters.
_CUT, _HOLD = "\U0010ffff", "\U0010fffe"

_TITLES = "Capt|Col|Dr|Fr|Gen|Gov|Hon|Hr|Lt|Mlle|Mme|Mrs?|Ms|Mt|Prof|Rep|Rev|Sen|Sgt|Sra?|St|vgl|vs"
_BEFORE_NUMBERS = "[Aa]rt|ca|[Ff]ig|[Nn][or]|pp|[Vv]ol|Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec"
_ORDINAL = r"(?:[Dd](?:er|ie|as|e[mns])|[Ii]m|[Zz]u[mr]|vom|beim|Am|[^I] am) \d\d?"
_END, _OPENING = "[.!?][.!?\"'”’»)]*", "[\"'“‘„«(¿¡]*"
_LIST_MARK = r"(?:[-*+•–]|#+|\d{1,3}[.)])[ \t]+"

_HOLDS = (
    (rf"((?:^|[^\pL\pN'’])(?:{_TITLES}|{_ORDINAL}|\pL(?:\.\pL)+|[A-HJ-Z])\.)", rf"\1{_HOLD}"),
    (rf"(\b(?:{_BEFORE_NUMBERS})\.)(\s+\d)", rf"\1{_HOLD}\2"),
    (rf"(\b(?i:{ABBREVIATIONS})\.)(\s+{_OPENING}\p{{Ll}})", rf"\1{_HOLD}\2"),
    (r"([^\n]{40}[\pL,])(\r?\n\pL)", rf"\1{_HOLD}\2"),  # A line that was wrapped.
)
_CUTS = (
    (rf"({_END})(\s+{_OPENING}[\p{{Lu}}\p{{Lo}}\pN])", rf"\1{_CUT}\2"),
    (rf"({AFTER_WORD})(\s+{_OPENING}\p{{Ll}})", rf"\1{_CUT}\2"),
    (r"([。！？؟।]+[”」』]*)", rf"\1{_CUT}"),
    (r"\t", rf"{_CUT}\0"),
    (rf"(?m)^([ \t]*{_LIST_MARK})(.*\n)", rf"{_CUT}\1{_CUT}\2"),
    (rf"(\n[ \t]*{_LIST_MARK})", rf"{_CUT}\1{_CUT}"),
    (rf"([^\s{_HOLD}])(\s*\n\s*\P{{Ll}}|\s*\n\s*\n)", rf"\1{_CUT}\2"),
)
_CUT_WITHOUT_CAPITALS = (rf"({_END})(\s+{_OPENING}\pL)", rf"\1{_CUT}\2")
_USUAL_CHARACTERS = [*map(chr, [*range(0x3100), *range(0xFE00, 0x10000)])]
_FAR_SHORTER = "Several sentences came back far shorter. Export the model with `by_sentence` set."


def by_sentence(model: Any, search: Search) -> Search:
    """`search`, for texts that are split as the model's text methods would split them."""
    usual, told = model._manner(""), model._manner("translate English to German: a")
    lacking = _lacking_span(model)
    kept = f"{CODE.pattern}|{lacking}"

    def translate(text: Tensor, options: Tensors) -> Tensors:
        text = tf.strings.regex_replace(text, f"[{_CUT}{_HOLD}]", "\ufffd")
        instruction = tf.fill(tf.shape(text), "")
        if told.instruction:
            typed = rf"(?s)^({INSTRUCTION.pattern})(\S.*)"
            instruction = tf.where(_matches(text, typed), _replaced(text, (typed, r"\1")), "")
            text = _replaced(text, (typed, r"\2"))
        is_told = instruction != ""
        splits = tf.where(is_told, bool(told.by_sentence), bool(usual.by_sentence))
        keeps = tf.where(is_told, told.signs == "kept", usual.signs == "kept")

        composed = tensorflow_text.normalize_utf8(text, "NFC")
        loses = keeps & _holds(composed, lacking)
        marked = tf.where(splits, _with_cuts(composed), composed)
        sentences = _count_worded(_pieces(marked))
        marked = tf.where(loses, _replaced(marked, (kept, rf"{_CUT}\0{_CUT}")), marked)
        pieces = _pieces(marked)
        is_whole = ~loses & ((sentences == 0) | (pieces.row_lengths() == 1))

        pieces = tf.strings.split(tf.where(is_whole, text, _joined(pieces, _CUT)), _CUT)
        owners, sources = pieces.value_rowids(), pieces.values
        is_kept = _holds(sources, kept) & tf.gather(loses, owners)
        is_read = tf.gather(is_whole, owners) | (_holds(sources, r"\pL") & ~is_kept)
        count = tf.cast(options.get("num_return_sequences", 1), "int32")
        one_each = "A text of several sentences has only one result."
        with _checking((count == 1) | tf.reduce_all(sentences <= 1), one_each):
            places = tf.where(is_read)
        found = search(tf.gather_nd(tf.gather(instruction, owners) + sources, places), options)

        def spread(rows: Tensor, values: Tensor) -> Tensor:
            filled = tf.tile(rows[:, None], [1, count])
            return tf.tensor_scatter_nd_update(filled, places, tf.reshape(values, [-1, count]))

        written = spread(sources, found["text"])
        is_lost = tf.gather(~is_whole, owners)[:, None] & (written == "")
        written = tf.where(is_lost, sources[:, None], written)
        # A model ends a part with a full stop, as if it were a sentence.
        is_part = tf.gather(loses, owners) & is_read & _holds(sources, r"[\pL\pN]$")
        written = tf.where(is_part[:, None], _replaced(written, (r"([^.])[.。]$", r"\1")), written)
        scores = spread(tf.zeros(tf.shape(sources)), found["scores"])
        written = tf.strings.unsorted_segment_join(written + _gaps(pieces), owners, tf.size(text))
        results = _replaced(written, (rf"([^\x{{3000}}-\x{{ffef}}]){_HOLD}", r"\1 "), (_HOLD, ""))
        if usual.by_sentence is None:
            with _checking(~tf.reduce_any(_is_far_shorter(text, results[:, 0])), _FAR_SHORTER):
                results = tf.identity(results)
        scores = tf.math.unsorted_segment_sum(scores, owners, tf.size(text))
        return {"text": tf.reshape(results, [-1]), "scores": tf.reshape(scores, [-1])}

    return translate


def with_capitals(
    model: Any, tokenizer: Any, run: Any, sources: Tensor, sequences: Tensor
) -> Tensor:
    """The strings of `sequences`, as `capitals.with_capitals` gives them."""
    unknown, filler = model.tokenizer.unknown_id, model.tokenizer.filler_id
    repeats = tf.shape(sequences, "int64")[0] // sources.nrows()
    sources = tf.gather(sources, tf.range(sources.nrows() * repeats) // repeats)
    lengths = tf.reduce_sum(tf.cast(sequences != filler, "int64"), axis=1)
    fits = 2 * tf.maximum(sources.row_lengths(), lengths + 1) <= model.max_length
    places = tf.where(fits & tf.reduce_any(sequences == unknown, axis=1))

    def read_again() -> Tensor:
        left = tf.gather(sources, places[:, 0]).to_tensor(filler)
        length = tf.reduce_max(tf.gather_nd(lengths, places))
        right = tf.gather_nd(sequences, places)[:, :length]
        right = tf.pad(right, [[0, 0], [0, 1]], constant_values=model.tokenizer.end_ids[0])
        numbers = {"num_beams": 1, "do_sample": 0, "min_new_tokens": 0}
        own = {name: tf.constant(x, "int64") for name, x in numbers.items()}
        own |= {"max_new_tokens": length + 1, "score_input": tf.shape(left, "int64")[1]}
        rows = tf.RaggedTensor.from_tensor(tf.concat([left, right], 1))
        found, width = run(rows, **own)["sequences"], tf.shape(sequences)[1]
        found = tf.pad(found, [[0, 0], [0, width]], constant_values=filler)[:, :width]
        return tf.tensor_scatter_nd_update(sequences, places, found)

    letters = tf.cond(tf.size(places) > 0, read_again, lambda: sequences)
    return tokenizer.decode(sequences, letters=letters)


def _lacking_span(model: Any) -> str:
    """The pattern of a word with a letter that the vocabulary lacks, or of any other such signs."""
    candidates = {*_USUAL_CHARACTERS, *"".join(model.tokenizer.pieces)}
    known = sorted(ord(x) for x in candidates if not model._protector.would_lose(x))
    codes = set(known)
    firsts, lasts = ([x for x in known if x + step not in codes] for step in (-1, 1))
    ranges = "".join(rf"\x{{{a:x}}}-\x{{{b:x}}}" for a, b in zip(firsts, lasts, strict=True))
    ranges += _CUT + _HOLD
    word = rf"(?:{LETTER}|\pM)*"
    return rf"(?:{word}[^\PL{ranges}]{word}|[^{ranges}][\p{{Cf}}\p{{Mn}}\p{{Sk}}]*)+"


def _with_cuts(text: Tensor) -> Tensor:
    held = _replaced(tf.strings.strip(text), *_HOLDS)
    held = tf.where(_holds(text, r"\p{Lu}"), held, _replaced(held, _CUT_WITHOUT_CAPITALS))
    return _replaced(held, *_CUTS, (_HOLD, ""))


def _pieces(marked: Tensor) -> Tensor:
    """Ragged. The space and the punctuation after a cut are pieces of their own."""
    gap = rf"\s*{_CUT}(?:{_CUT}|[\s.,;:!?)。，、])*"
    pieces = tf.strings.split(_replaced(tf.strings.strip(marked), (gap, rf"{_CUT}\0{_CUT}")), _CUT)
    return tf.ragged.boolean_mask(pieces, pieces != "")


def _count_worded(pieces: Tensor) -> Tensor:
    return tf.reduce_sum(pieces.with_values(tf.cast(_holds(pieces.values, r"\pL"), "int64")), 1)


def _gaps(pieces: Tensor) -> Tensor:
    """A mark after each piece that ends a sentence with no space, and is not its text's last."""
    following = tf.concat([pieces[:, 1:], tf.fill([pieces.nrows(), 1], " ")], 1).values
    is_unspaced = _holds(pieces.values, "[。！？][”」』]*$") & ~_holds(following, rf"^{SPACES}")
    return tf.where(is_unspaced, _HOLD, "")[:, None]


def _is_far_shorter(source: Tensor, result: Tensor) -> Tensor:
    before, after = (_count_worded(_pieces(_with_cuts(x))) for x in (source, result))
    sizes = [tf.strings.length(x, "UTF8_CHAR") for x in (source, result)]
    return (2 * sizes[1] < sizes[0]) & (tf.maximum(after, 1) < before)


def _joined(pieces: Tensor, separator: str) -> Tensor:
    return tf.strings.reduce_join(pieces, 1, separator=separator)


def _replaced(text: Tensor, *changes: tuple[str, str]) -> Tensor:
    for pattern, replacement in changes:
        text = tf.strings.regex_replace(text, pattern, replacement)
    return text


def _matches(text: Tensor, pattern: str) -> Tensor:
    return tf.strings.regex_full_match(text, pattern)


def _holds(text: Tensor, pattern: str) -> Tensor:
    return _matches(text, f"(?s).*(?:{pattern}).*")


def _checking(condition: Tensor, message: str) -> Any:
    return tf.control_dependencies([tf.debugging.Assert(condition, [message])])
