"""A checkpoint's sentencepiece model, as the tokenizer that its class in transformers makes."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from keras_xformer.inputs.subwords import WORD_MARK, merges_of
from keras_xformer.pretrained.files import Files

_FILES = {
    "Gemma": "tokenizer.model",
    "Llama": "tokenizer.model",
    "M2M100": "sentencepiece.bpe.model",
    "Nllb": "sentencepiece.bpe.model",
    "T5": "spiece.model",
    "XLMRoberta": "sentencepiece.bpe.model",
}

# fairseq numbers these first, in place of sentencepiece's own three.
_FAIRSEQ_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]

# M2M-100's files do not list its languages. They follow its pieces, in this order.
_M2M100_LANGUAGES = {
    "m2m100": """
        af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu
        ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr
        ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr
        uk ur uz vi wo xh yi yo zh zu
    """,
    "wmt21": "en ha is ja cs ru zh de",
}

# Times one more than its length, the score of a piece that only the other language has. So it is
# chosen only if it is a character that cannot be spelled otherwise.
_FOREIGN_SCORE = -1000.0


def from_sentencepiece(
    files: Files, kind: str, settings: Mapping[str, Any], tokens: Mapping[str, str], target: bool
) -> tokenizers.Tokenizer | None:
    """The tokenizer of sources, or of targets. None if the class has no such file here."""
    from sentencepiece import sentencepiece_model_pb2

    name = _FILES.get(kind, f"{'target' if target else 'source'}.spm")
    if not files.has(name, *(["vocab.json"] if kind == "M2M100" or kind not in _FILES else [])):
        return None
    model = sentencepiece_model_pb2.ModelProto()
    try:
        model.ParseFromString(files.path(name).read_bytes())
    except Exception as error:  # protobuf's own type.
        raise ValueError(f"Its {name} is damaged, or is not a sentencepiece model.") from error
    scores = {piece.piece: piece.score for piece in model.pieces}
    pieces, added = _numbered(files, kind, settings, list(scores))
    trainer, unknown = model.trainer_spec, tokens["unk_token"]
    if trainer.model_type == trainer.UNIGRAM:
        entries = [(x, scores.get(x, _FOREIGN_SCORE * (len(x) + 1))) for x in pieces]
        splitter = models.Unigram(entries, pieces.index(unknown), trainer.byte_fallback)
    elif trainer.model_type == trainer.BPE:
        ids = {piece: i for i, piece in enumerate(pieces)}
        learned = (x.piece for x in model.pieces if x.type == x.NORMAL and x.piece in ids)
        merges = merges_of(sorted(learned, key=lambda piece: -scores[piece]), ids)
        options = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": trainer.byte_fallback}
        splitter = models.BPE(ids, merges, **options)
    else:
        raise ValueError(f"Its {name} is neither a unigram nor a byte-pair model.")

    engine = tokenizers.Tokenizer(splitter)
    if rules := model.normalizer_spec.precompiled_charsmap:
        engine.normalizer = normalizers.Precompiled(rules)
    engine.decoder = decoders.Metaspace(WORD_MARK)
    engine.add_special_tokens(added)
    if name == "tokenizer.model":
        engine.add_tokens([x.piece for x in model.pieces if x.type == x.USER_DEFINED])
        _prepare_for_language_model(engine, kind, settings, tokens)
    elif kind in ("M2M100", "Nllb"):
        spaces = [normalizers.Replace(Regex(" {2,}"), " ")]
        if kind == "M2M100":
            spaces.append(normalizers.Strip())
        engine.normalizer = normalizers.Sequence([*filter(None, [engine.normalizer]), *spaces])
        engine.pre_tokenizer = pre_tokenizers.Metaspace(WORD_MARK)
    return engine


def _numbered(
    files: Files, kind: str, settings: Mapping[str, Any], own: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The pieces in the order of the network's ids, and those of them that are special."""
    if kind == "T5":
        added = [f"<extra_id_{i}>" for i in range(settings.get("extra_ids", 100))][::-1]
        return [*own, *added], added
    if kind == "XLMRoberta":
        return [*_FAIRSEQ_TOKENS, *own[3:], "<mask>"], []
    if kind == "Nllb":
        return [*_FAIRSEQ_TOKENS, *own[3:]], []
    if kind in ("Gemma", "Llama"):
        return list(own), []
    ids = files.json("vocab.json")
    pieces = sorted(ids, key=ids.get)
    if [ids[piece] for piece in pieces] != list(range(len(pieces))):
        raise ValueError("The ids in its vocab.json have gaps.")
    if kind == "M2M100":
        codes = _M2M100_LANGUAGES.get(settings.get("language_codes", "m2m100"), "")
        return pieces, [f"__{code}__" for code in codes.split()]
    return pieces, [piece for piece in pieces if piece.startswith(">>") and piece.endswith("<<")]


def _prepare_for_language_model(
    engine: tokenizers.Tokenizer, kind: str, settings: Mapping[str, Any], tokens: Mapping[str, str]
) -> None:
    """Spaces are kept as they are, and bytes spell what the pieces cannot."""
    engine.normalizer = normalizers.Replace(" ", WORD_MARK)
    steps = [decoders.Replace(WORD_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if kind == "Llama" and settings.get("add_prefix_space") is not False:
        steps.append(decoders.Strip(" ", left=1))
    engine.decoder = decoders.Sequence(steps)
    start = [tokens["bos_token"]] if settings.get("add_bos_token", kind == "Llama") else []
    end = [tokens["eos_token"]] if settings.get("add_eos_token") else []
    engine.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", *end],
        pair=[*start, "$A", *end, *start, "$B", *end],
        special_tokens=[(token, engine.token_to_id(token)) for token in (*start, *end)],
    )
