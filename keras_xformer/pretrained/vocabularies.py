"""A checkpoint's tokenizer files, in whichever form, as one `tokenizer.json`.

Where the checkpoint names one of transformers' tokenizer classes, that class decides how text is
prepared, whatever a `tokenizer.json` says. The same is done here, for the same ids.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from keras_xformer.generation.chat import ChatFormat
from keras_xformer.inputs.subwords import WORD_MARK
from keras_xformer.inputs.tokenizer import CheckpointTokenizer, parse
from keras_xformer.pretrained.families.family import Config, Family
from keras_xformer.pretrained.files import Files
from keras_xformer.pretrained.kinds import check_kind
from keras_xformer.pretrained.search_settings import as_list
from keras_xformer.pretrained.sentencepieces import from_sentencepiece

_ALIASES = {"DistilBert": "Bert", "Bart": "Roberta", "Whisper": "GPT2"}
_FLAGS = """
    do_lower_case strip_accents tokenize_chinese_chars add_prefix_space add_bos_token add_eos_token
    legacy clean_up_tokenization_spaces
""".split()
_ROLES = (
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
)
_USUAL_TOKENS = {  # In the order of the roles.
    "Bert": ("", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"),
    "Gemma": ("<bos>", "<eos>", "<unk>", "", "<pad>"),
    "GPT2": ("<|endoftext|>",) * 3,
    "Llama": ("<s>", "</s>", "<unk>"),
    "M2M100": ("<s>", "</s>", "<unk>", "</s>", "<pad>"),
    "Marian": ("", "</s>", "<unk>", "", "<pad>"),
    "MPNet": ("<s>", "</s>", "[UNK]", "</s>", "<pad>", "<s>", "<mask>"),
    "Nllb": ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"),
    "Qwen2": ("", "<|endoftext|>", "<|endoftext|>", "", "<|endoftext|>"),
    "Roberta": ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"),
    "T5": ("", "</s>", "<unk>", "", "<pad>"),
    "XLMRoberta": ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"),
}

# What `clean_up_tokenization_spaces` removes the spaces from.
_DETACHED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LANGUAGE_CODE = re.compile(r"([a-z]{3}_[A-Z][a-z]{3})|__([a-z]{2,3})__")  # NLLB's, and M2M-100's.


def read_tokenizer(
    files: Files, family: Family, config: Config, generation: dict[str, Any]
) -> CheckpointTokenizer:
    """The checkpoint's, with its special ids, its chat template and its languages."""
    vocabulary = Vocabulary(files, config.get("tokenizer_class") or family.tokenizer_class)
    size = config["vocab_size"]
    engine = vocabulary.engine(size)
    if files.json("sentence_bert_config.json").get("do_lower_case"):
        rest = [engine.normalizer] if engine.normalizer else []
        engine.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])

    def find(role: str) -> list[int]:
        """The tokenizer's word goes first: a config's ids are often left from another model."""
        ids = as_list(engine.token_to_id(vocabulary.tokens.get(role, "")))
        return ids or as_list(config.get(f"{role}_id"))

    ends = as_list(generation.get("eos_token_id")) or find("eos_token")
    ends = [i for i in ends if 0 <= i < size] or find("eos_token")
    # Only an encoder of text needs an id to be kept for padding. Others often name a real token.
    pads = find("pad_token") if family.shape != "decoder" and family.reads == "text" else [None]
    start = generation.get("decoder_start_token_id", config.get("decoder_start_token_id"))
    if not pads or (family.shape != "encoder" and not ends):
        raise ValueError(f"It names no {'eos' if pads else 'pad'}_token.")
    if family.shape == "encoder-decoder" and start is None:
        raise ValueError("It names no decoder_start_token_id.")
    apart = vocabulary.splits_targets_apart()
    tokenizer = CheckpointTokenizer(
        engine.to_str(),
        size=size,
        pad_id=pads[0],
        start_id=start,
        end_ids=ends,
        chat_template=vocabulary.chat_template() if family.shape == "decoder" else None,
        named_tokens=vocabulary.tokens,
        target_definition=vocabulary.engine(size, target=True).to_str() if apart else None,
        languages=vocabulary.languages(engine),
    )
    if codes := tokenizer.languages:  # It keeps the place for the code of `source_language`.
        tokenizer.open_with(codes.get("eng_Latn") or codes.get("en") or min(codes.values()))
    # Some checkpoints do not list the token that ends a turn. A faulty template fails in `chat`.
    with contextlib.suppress(ValueError):
        if (end := ChatFormat(tokenizer).end_of_turn()) is not None and end not in ends:
            tokenizer.end_ids += (end,)
    return tokenizer


def declared_languages(
    files: Files, tokenizer: CheckpointTokenizer, generation: dict[str, Any]
) -> dict[str, str]:
    """A translator's arguments. A forced first token goes before the tokenizer's `tgt_lang`."""
    settings, codes = files.json("tokenizer_config.json"), tokenizer.languages
    named = {"source_language": settings.get("src_lang")}
    if generation.get("forced_bos_token_id") not in codes.values():
        named["target_language"] = settings.get("tgt_lang")
    return {name: code for name, code in named.items() if code in codes}


class Vocabulary:
    """Reads the files.

    Attributes:
        settings: `tokenizer_config.json`.
        tokens: The special tokens by role, such as `"pad_token"`.
    """

    def __init__(self, files: Files, usual_class: str) -> None:
        self._files = files
        self.settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
        for key in filter(self.settings.get, _FLAGS):
            check_kind("tokenizer_config.json", key, self.settings[key], "flag")
        name = self.settings.get("tokenizer_class") or usual_class
        name = name.removesuffix("Fast").removesuffix("Tokenizer")
        self._kind = _ALIASES.get(name, name)
        usual = dict(zip(_ROLES, _USUAL_TOKENS.get(self._kind, ()), strict=False))
        given = {role: self.settings.get(role, usual.get(role)) for role in _ROLES}
        self.tokens = {role: _content(token) for role, token in given.items() if token}

    def engine(self, size: int, target: bool = False) -> tokenizers.Tokenizer:
        """The tokenizer of sources, or of targets, for a network with `size` ids."""
        for key in ("separate_vocabs", "split_special_tokens", "legacy_behaviour"):
            if self.settings.get(key):
                raise ValueError(f"Its tokenizer sets {key}, which is not supported.")
        engine = self._read(target)
        engine.no_padding()
        engine.no_truncation()
        self._add_tokens(engine)
        self._prepare_as_its_class(engine)
        if self.settings.get("clean_up_tokenization_spaces") and not isinstance(
            engine.model, models.BPE
        ):
            steps = [decoders.Replace(text, text.strip()) for text in _DETACHED]
            first = [engine.decoder] if engine.decoder else []
            engine.decoder = decoders.Sequence([*first, decoders.Fuse(), *steps])
        fields = json.loads(engine.to_str())
        # A token that the network has no id for, such as BART's <mask>, is left to be plain text.
        fields["added_tokens"] = [token for token in fields["added_tokens"] if token["id"] < size]
        added = {token.content for token in engine.get_added_tokens_decoder().values()}
        if any(i >= size and piece not in added for piece, i in engine.get_vocab().items()):
            raise ValueError(
                f"Its tokenizer has more entries than the {size:,} ids of its weights."
            )
        return parse(json.dumps(fields))

    def splits_targets_apart(self) -> bool:
        """Whether targets have a tokenizer of their own."""
        return self._files.has("target.spm") and not self._files.has("tokenizer.json")

    def languages(self, engine: tokenizers.Tokenizer) -> dict[str, int]:
        """The id of each language's code, if its texts open with one."""
        if self._kind not in ("Nllb", "M2M100"):
            return {}
        added = engine.get_added_tokens_decoder()
        codes = ((_LANGUAGE_CODE.fullmatch(added[i].content), i) for i in sorted(added))
        if not (found := {code[1] or code[2]: i for code, i in codes if code}):
            raise ValueError(
                "Its tokenizer gives no ids for language codes. Add its tokenizer.json."
            )
        return found

    def _read(self, target: bool) -> tokenizers.Tokenizer:
        files, kind = self._files, self._kind
        if files.has("tokenizer.json"):
            definition = json.dumps(files.json("tokenizer.json"))
            with _reading("tokenizer.json"):
                return tokenizers.Tokenizer.from_str(definition)
        if kind in ("Bert", "MPNet") and files.has("vocab.txt"):
            path, unknown = str(files.path("vocab.txt")), self.tokens["unk_token"]
            with _reading("vocab.txt"):
                engine = tokenizers.Tokenizer(models.WordPiece.from_file(path, unk_token=unknown))
            engine.decoder = decoders.WordPiece()
            return engine
        if kind in ("GPT2", "Roberta", "Qwen2") and files.has("vocab.json", "merges.txt"):
            paths = [str(files.path(name)) for name in ("vocab.json", "merges.txt")]
            with _reading("vocab.json or merges.txt"):
                engine = tokenizers.Tokenizer(models.BPE.from_file(*paths))
            engine.decoder = decoders.ByteLevel()
            if kind == "Qwen2":
                words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), "isolated")
                as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
                engine.normalizer = normalizers.NFC()
                engine.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
            return engine
        if found := from_sentencepiece(files, kind, self.settings, self.tokens, target):
            return found
        raise ValueError("It has no tokenizer.json. Save its tokenizer there with transformers.")

    def added_tokens(self) -> dict[str, int]:
        """The id of each, as the files give it."""
        own = {x["id"]: x for x in self._files.json("tokenizer.json").get("added_tokens", ())}
        return {fields["content"]: i for i, fields in (own | self._listed_tokens()).items()}

    def _listed_tokens(self) -> dict[int, dict[str, Any]]:
        listed = {i: {"content": text} for text, i in self._files.json("added_tokens.json").items()}
        return listed | {
            int(i): x for i, x in self.settings.get("added_tokens_decoder", {}).items()
        }

    def _add_tokens(self, engine: tokenizers.Tokenizer) -> None:
        known = {token.content for token in engine.get_added_tokens_decoder().values()}
        for _, fields in sorted(self._listed_tokens().items()):
            if fields["content"] not in known:
                engine.add_tokens([tokenizers.AddedToken(**fields)])
        known = {x.content for x in engine.get_added_tokens_decoder().values() if x.special}
        present = [x for x in self.tokens.values() if engine.token_to_id(x) is not None]
        engine.add_special_tokens([token for token in present if token not in known])

    def _prepare_as_its_class(self, engine: tokenizers.Tokenizer) -> None:
        kind, settings, model = self._kind, self.settings, engine.model

        def special(role: str) -> tuple[str, int]:
            if role not in self.tokens or engine.token_to_id(self.tokens[role]) is None:
                raise ValueError(f"Its tokenizer has no {role}.")
            return self.tokens[role], engine.token_to_id(self.tokens[role])

        if kind in ("Bert", "MPNet") and isinstance(model, models.WordPiece):
            engine.normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
                strip_accents=settings.get("strip_accents"),
                lowercase=settings.get("do_lower_case", True),
            )
            engine.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
            ends = special("sep_token"), special("cls_token")
            engine.post_processor = processors.BertProcessing(*ends)
            if kind == "MPNet":
                engine.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=False)
        elif kind in ("GPT2", "Roberta") and isinstance(model, models.BPE):
            spaced = bool(settings.get("add_prefix_space"))
            engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=spaced)
            if kind == "Roberta":
                engine.post_processor = processors.RobertaProcessing(
                    special("sep_token"), special("cls_token"), add_prefix_space=spaced
                )
        elif kind in ("T5", "Marian", "XLMRoberta") and isinstance(model, models.Unigram):
            unspaced = kind == "XLMRoberta" and settings.get("add_prefix_space") is False
            marker = pre_tokenizers.Metaspace(WORD_MARK, "never" if unspaced else "always")
            engine.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), marker]
            )
            if kind == "XLMRoberta":
                ends = special("eos_token"), special("bos_token")
                engine.post_processor = processors.RobertaProcessing(*ends, trim_offsets=False)
            else:
                end = self.tokens["eos_token"]
                engine.post_processor = processors.TemplateProcessing(
                    single=["$A", end],
                    pair=["$A", end, "$B", end],
                    special_tokens=[special("eos_token")],
                )
        elif kind == "Llama" and getattr(model, "byte_fallback", False):
            scheme = "always" if settings.get("legacy") else "first"
            scheme = "never" if settings.get("add_prefix_space") is False else scheme
            engine.normalizer = normalizers.Sequence([])
            engine.pre_tokenizer = pre_tokenizers.Metaspace(WORD_MARK, scheme, split=False)

    def chat_template(self) -> str | None:
        """The Jinja source of the default template."""
        if self._files.has("chat_template.jinja"):
            return self._files.path("chat_template.jinja").read_text(encoding="utf-8")
        template = self.settings.get("chat_template")
        if isinstance(template, list):
            template = next((x["template"] for x in template if x["name"] == "default"), None)
        return template or None


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers raises nothing narrower.
        raise ValueError(f"Its {name} is damaged: {error}.") from error


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])
