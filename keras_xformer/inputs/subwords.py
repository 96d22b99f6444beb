"""Our subword vocabulary: how it is learned, and how a `tokenizer.json` spells it."""

import io
import json
import re
from collections import Counter
from collections.abc import Container, Iterable
from typing import NamedTuple

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

PAD_ID, START_ID, END_ID, UNKNOWN_ID = range(4)
SPECIAL_PIECES = ("<pad>", "<s>", "</s>", "<unk>")
BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
WORD_MARK = "\u2581"
UNKNOWN_TEXT = "\ufffd"
SIGMAS = ("\u03c2", "\u03c3")

# White space, control characters, the byte order mark and the word mark all count as a space.
# They are listed because `\s` differs between the regex engines of tokenizers and TensorFlow.
_SPACE_CHARACTERS = (
    r"\x{0}-\x{20}\x{7f}-\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}"
    r"\x{2581}\x{3000}\x{feff}"
)
SPACES = f"[{_SPACE_CHARACTERS}]+"
_SPACE_TEXT = "".join(
    chr(code)
    for first, last in re.findall(r"{(\w+)}(?:-\\x{(\w+)})?", _SPACE_CHARACTERS)
    for code in range(int(first, 16), int(last or first, 16) + 1)
)

# A word, for tagging: a run of letters and digits, or any other character with the marks on it.
# In scripts that put no spaces between words, each character is one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
LETTER = rf"(?:[^\P{{L}}{_UNSPACED}]|\p{{N}})"
_JOINERS = r"\x{ad}\x{200c}\x{200d}"
WORD = rf"{LETTER}(?:{LETTER}|[\p{{M}}{_JOINERS}])*|[^{_SPACE_CHARACTERS}][\p{{M}}{_JOINERS}]*"

# A smaller vocabulary cannot spare 256 entries for bytes.
MIN_SIZE_WITH_BYTES = 512

_RESERVED = frozenset({*SPECIAL_PIECES, *BYTE_PIECES})
_MAX_WORD_CHARACTERS = 4000  # sentencepiece skips what is too long, so longer words are cut up.
_MAX_WORDS = 2_000_000
_WORD_SPLITTER = pre_tokenizers.Split(Regex(WORD), "removed", invert=True)


class Style(NamedTuple):
    """How text is prepared before it is split into pieces."""

    lowercase: bool = False
    keep_spaces: bool = False
    split_words: bool = False

    @classmethod
    def of(cls, definition: str) -> "Style":
        """The style of a `tokenizer.json` that `assemble` made."""
        fields = json.loads(definition)
        steps = [step["type"] for step in fields["normalizer"]["normalizers"]]
        split_words = fields["pre_tokenizer"]["type"] == "Sequence"
        return cls("Lowercase" in steps, "Strip" not in steps, split_words)


def train_pieces(
    texts: Iterable[str], vocabulary_size: int, style: Style, characters: bool
) -> list[str]:
    """Learn at most `vocabulary_size` byte-pair pieces, or single characters."""
    import sentencepiece

    words, breaks = _count_words(texts, style)
    layout = ["\n", "\t", *sorted(breaks - {"\n"})] if style.keep_spaces or breaks else []
    if not words:
        raise ValueError("There is no text to learn a vocabulary from.")
    with_bytes = vocabulary_size >= MIN_SIZE_WITH_BYTES
    room = vocabulary_size - len(SPECIAL_PIECES) - with_bytes * len(BYTE_PIECES) - len(layout) - 1
    counts: Counter[str] = Counter()
    for word, count in words.items():
        for character in word:
            counts[character] += count
    rare = {}
    if len(counts) > room:
        if not with_bytes:
            raise ValueError(
                f"A vocabulary of {vocabulary_size} is too small for the {len(counts)} characters "
                f"of this text. Use {vocabulary_size - room + len(counts)} or more."
            )
        # The rarest characters are left to be spelled in bytes.
        rare = {ord(character): " " for character, _ in counts.most_common()[room * 3 // 4 :]}

    parts = ((part, n) for word, n in words.items() for part in word.translate(rare).split(" "))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{part}\t{count}" for part, count in parts if part),
        input_format="tsv",
        max_sentence_length=4 * _MAX_WORD_CHARACTERS,
        model_writer=model,
        model_type="char" if characters else "bpe",
        vocab_size=vocabulary_size - len(layout),
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=with_bytes,
        split_digits=True,
        normalization_rule_name="identity",
        pad_id=PAD_ID,
        bos_id=START_ID,
        eos_id=END_ID,
        unk_id=UNKNOWN_ID,
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [*(trained.id_to_piece(i) for i in range(len(trained))), *layout]


def _count_words(texts: Iterable[str], style: Style) -> tuple[Counter[str], set[str]]:
    """The words, and the kinds of line break inside a text.

    Pieces stay within words, so this is all that they depend on. The rarest may be forgotten.
    """
    breaks = set[str]()
    normalizer, words = _normalizer(style._replace(keep_spaces=False)), Counter[str]()
    word = re.compile(f"[^ ]{{1,{_MAX_WORD_CHARACTERS}}}")
    for text in texts:
        breaks.update(filter(text.strip().__contains__, "\n\r"))
        # sentencepiece would take this for the unknown token, and not count its characters.
        words.update(word.findall(normalizer.normalize_str(text).replace("<unk>", "< unk >")))
        if len(words) > _MAX_WORDS:
            words = Counter(dict(words.most_common(_MAX_WORDS // 2)))
    return words, breaks


def assemble(pieces: list[str], style: Style) -> tokenizers.Tokenizer:
    """The tokenizer that splits text as sentencepiece does with these pieces, best first."""
    ids = {piece: i for i, piece in enumerate(pieces)}
    merges = merges_of((piece for piece in pieces if piece not in _RESERVED), ids)
    pad, start, end, unknown = SPECIAL_PIECES
    tokenizer = tokenizers.Tokenizer(
        models.BPE(
            ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=BYTE_PIECES[0] in ids
        )
    )
    tokenizer.normalizer = _normalizer(style)
    marker = pre_tokenizers.Metaspace(WORD_MARK, "never" if style.keep_spaces else "always")
    tokenizer.pre_tokenizer = (
        pre_tokenizers.Sequence([_WORD_SPLITTER, marker]) if style.split_words else marker
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", pair=f"$A {end} $B:1 {end}:1", special_tokens=[(end, END_ID)]
    )
    # The special pieces are not "added tokens", so that a typed "</s>" stays text in any client.
    # The decoder removes them instead.
    steps = [
        decoders.Replace(Regex(f"^({pad}|{start}|{end})$"), ""),
        decoders.Replace(Regex(f"^{unknown}$"), UNKNOWN_TEXT),
        decoders.Replace(WORD_MARK, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    if not style.keep_spaces:
        steps += [decoders.Replace(Regex(SPACES), " "), decoders.Replace(Regex("^ | $"), "")]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def merges_of(pieces: Iterable[str], known: Container[str]) -> list[tuple[str, str]]:
    """Each way to make one of the pieces out of two known ones. Their order is kept."""
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in known and piece[cut:] in known
    ]


def case_variants(pieces: list[str]) -> list[str]:
    """Each piece in lower and upper case and, if it begins a word, capitalised. Rank is kept."""
    variants = []
    for piece in pieces:
        forms = [piece]
        if piece not in _RESERVED:
            lower = piece.lower()
            title = WORD_MARK + lower[1:].capitalize() if piece.startswith(WORD_MARK) else lower
            forms = [form for form in (lower, title, lower.upper()) if len(form) == len(piece)]
        variants += [*forms, *([piece] if len(piece) == 1 else [])]
    return list(dict.fromkeys(variants))


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where each `WORD` of `text` starts and ends, as Python string indices."""
    return [span for _, span in _WORD_SPLITTER.pre_tokenize_str(text)]


def character_size(piece: str) -> int:
    """How many tokens spell the character that `piece` begins, or 0 if it is a later byte."""
    byte = int(piece[1:-1], 16) if piece in _RESERVED and piece not in SPECIAL_PIECES else 0
    return 1 if byte < 0x80 else 0 if byte < 0xC0 else 2 if byte < 0xE0 else 3 if byte < 0xF0 else 4


def is_blank(text: str) -> bool:
    """Whether `text` holds nothing but `SPACES`."""
    return not text.strip(_SPACE_TEXT)


def _normalizer(style: Style) -> normalizers.Normalizer:
    steps = [normalizers.NFC()]
    if style.lowercase:  # Libraries differ on whether a word ends in a final sigma.
        steps += [normalizers.Lowercase(), normalizers.Replace(*SIGMAS)]
    if not style.keep_spaces:
        steps += [normalizers.Replace(Regex(SPACES), " "), normalizers.Strip()]
    return normalizers.Sequence(steps)
