"""Our subword vocabulary: how it is learned, and how a `tokenizer.json` spells it."""

import io
from collections import Counter
from collections.abc import Iterable

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

PAD_ID, START_ID, END_ID, UNKNOWN_ID = range(4)
SPECIAL_PIECES = ("<pad>", "<s>", "</s>", "<unk>")
BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
WORD_MARK = "\u2581"
UNKNOWN_TEXT = "\ufffd"

# White space, control characters, the byte order mark and the word mark all count as a space.
# They are listed because `\s` differs between the regex engines of tokenizers and TensorFlow.
SPACES = (
    r"[\x{0}-\x{20}\x{7f}-\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}"
    r"\x{2581}\x{3000}\x{feff}]+"
)

# A smaller vocabulary cannot spare 256 entries for bytes.
MIN_SIZE_WITH_BYTES = 512

_TRAINING_LINE_CHARACTERS = 4000


def train_subwords(texts: Iterable[str], vocabulary_size: int) -> tokenizers.Tokenizer:
    """Learn at most `vocabulary_size` byte-pair pieces."""
    import sentencepiece

    normalizer = _normalizer()
    lines = [line for text in texts if (line := normalizer.normalize_str(text))]
    if not lines:
        raise ValueError("There is no text to learn a vocabulary from.")
    with_bytes = vocabulary_size >= MIN_SIZE_WITH_BYTES
    room = vocabulary_size - len(SPECIAL_PIECES) - with_bytes * len(BYTE_PIECES) - 1
    counts = Counter("".join(lines))
    del counts[" "]
    if len(counts) > room:
        if not with_bytes:
            raise ValueError(
                f"A vocabulary of {vocabulary_size} is too small for the {len(counts)} characters "
                f"of this text. Use {vocabulary_size - room + len(counts)} or more."
            )
        # The rarest characters are left to be spelled in bytes.
        rare = {ord(character): " " for character, _ in counts.most_common()[room * 3 // 4 :]}
        lines = [line.translate(rare) for line in lines]

    step = _TRAINING_LINE_CHARACTERS  # sentencepiece skips longer lines.
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line[i : i + step] for line in lines for i in range(0, len(line), step)),
        max_sentence_length=4 * step,
        model_writer=model,
        model_type="bpe",
        vocab_size=vocabulary_size,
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
    return assemble([trained.id_to_piece(i) for i in range(len(trained))])


def assemble(pieces: list[str]) -> tokenizers.Tokenizer:
    """The tokenizer that splits text as sentencepiece does with these pieces, best first."""
    ids = {piece: i for i, piece in enumerate(pieces)}
    reserved = {*SPECIAL_PIECES, *BYTE_PIECES}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        if piece not in reserved
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    pad, start, end, unknown = SPECIAL_PIECES
    tokenizer = tokenizers.Tokenizer(
        models.BPE(
            ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=BYTE_PIECES[0] in ids
        )
    )
    tokenizer.normalizer = _normalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(WORD_MARK, prepend_scheme="always")
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", pair=f"$A {end} $B:1 {end}:1", special_tokens=[(end, END_ID)]
    )
    # The special pieces are not "added tokens", so that a typed "</s>" stays text in any client.
    # The decoder removes them instead.
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(Regex(f"^({pad}|{start}|{end})$"), ""),
            decoders.Replace(Regex(f"^{unknown}$"), UNKNOWN_TEXT),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Replace(Regex(SPACES), " "),
            decoders.Replace(Regex("^ | $"), ""),
        ]
    )
    return tokenizer


def _normalizer() -> normalizers.Normalizer:
    return normalizers.Sequence(
        [normalizers.NFC(), normalizers.Replace(Regex(SPACES), " "), normalizers.Strip()]
    )
