"""A checkpoint's tokenizer files, in whichever form, as one `tokenizer.json`.

Where the checkpoint names one of transformers' tokenizer classes, that class decides how text is
prepared, whatever a `tokenizer.json` says. The same is done here, for the same ids.
"""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from keras_xformer.pretrained.files import Files
from keras_xformer.text.subwords import WORD_MARK
from keras_xformer.text.tokenizer import parse

_ALIASES = {"DistilBert": "Bert", "Bart": "Roberta"}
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
    "GPT2": ("<|endoftext|>",) * 3,
    "Llama": ("<s>", "</s>", "<unk>"),
    "Marian": ("", "</s>", "<unk>", "", "<pad>"),
    "Roberta": ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"),
    "T5": ("", "</s>", "<unk>", "", "<pad>"),
    "XLMRoberta": ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"),
}

# What `clean_up_tokenization_spaces` removes the spaces from.
_DETACHED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")

# Times one more than its length, the score of a piece that only the other language has. So it is
# chosen only if it is a character that cannot be spelled otherwise.
_FOREIGN_SCORE = -1000.0


class Vocabulary:
    """Reads the files.

    Attributes:
        settings: `tokenizer_config.json`.
        tokens: The special tokens by role, such as `"pad_token"`.
    """

    def __init__(self, files: Files, usual_class: str) -> None:
        self._files = files
        self.settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
        name = self.settings.get("tokenizer_class") or usual_class
        name = name.removesuffix("Fast").removesuffix("Tokenizer")
        self._kind = _ALIASES.get(name, name)
        usual = dict(zip(_ROLES, _USUAL_TOKENS.get(self._kind, ()), strict=False))
        given = {role: self.settings.get(role, usual.get(role)) for role in _ROLES}
        self.tokens = {role: _content(token) for role, token in given.items() if token}

    def engine(self, size: int, target: bool = False) -> tokenizers.Tokenizer:
        """The tokenizer of sources, or of targets, for a network with `size` ids."""
        for key in ("separate_vocabs", "split_special_tokens"):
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
            raise ValueError(f"Its tokenizer has more entries than its vocab_size, {size}.")
        return parse(json.dumps(fields))

    def splits_targets_apart(self) -> bool:
        """Whether targets have a tokenizer of their own."""
        return self._files.has("target.spm") and not self._files.has("tokenizer.json")

    def _read(self, target: bool) -> tokenizers.Tokenizer:
        files, folder = self._files, self._files.folder
        if files.has("tokenizer.json"):
            return parse(json.dumps(files.json("tokenizer.json")))
        if files.has("source.spm", "target.spm", "vocab.json"):
            return self._sentencepiece(f"{'target' if target else 'source'}.spm", "vocab.json")
        if self._kind == "T5" and files.has("spiece.model"):
            return self._sentencepiece("spiece.model", None)
        if self._kind == "Bert" and files.has("vocab.txt"):
            path, unknown = str(folder / "vocab.txt"), self.tokens["unk_token"]
            engine = tokenizers.Tokenizer(models.WordPiece.from_file(path, unk_token=unknown))
            engine.decoder = decoders.WordPiece()
            return engine
        if self._kind in ("GPT2", "Roberta") and files.has("vocab.json", "merges.txt"):
            paths = (str(folder / name) for name in ("vocab.json", "merges.txt"))
            engine = tokenizers.Tokenizer(models.BPE.from_file(*paths))
            engine.decoder = decoders.ByteLevel()
            return engine
        raise ValueError("It has no tokenizer.json. Save its tokenizer there with transformers.")

    def _sentencepiece(self, name: str, ids_name: str | None) -> tokenizers.Tokenizer:
        """From a unigram model, and any file that numbers its pieces otherwise."""
        from sentencepiece import sentencepiece_model_pb2

        model = sentencepiece_model_pb2.ModelProto()
        model.ParseFromString((self._files.folder / name).read_bytes())
        if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
            raise ValueError(f"Its {name} is not a unigram model.")
        scores = {piece.piece: piece.score for piece in model.pieces}
        if ids_name:
            ids = self._files.json(ids_name)
            pieces = sorted(ids, key=ids.get)
            added = [piece for piece in pieces if piece.startswith(">>") and piece.endswith("<<")]
            if [ids[piece] for piece in pieces] != list(range(len(pieces))):
                raise ValueError(f"The ids in its {ids_name} have gaps.")
        else:
            added = [f"<extra_id_{i}>" for i in range(self.settings.get("extra_ids", 100))][::-1]
            pieces = [*scores, *added]
        entries = [
            (piece, scores.get(piece, _FOREIGN_SCORE * (len(piece) + 1))) for piece in pieces
        ]
        engine = tokenizers.Tokenizer(
            models.Unigram(entries, pieces.index(self.tokens["unk_token"]))
        )
        if rules := model.normalizer_spec.precompiled_charsmap:
            engine.normalizer = normalizers.Precompiled(rules)
        engine.decoder = decoders.Metaspace(WORD_MARK)
        engine.add_special_tokens(added)
        return engine

    def _add_tokens(self, engine: tokenizers.Tokenizer) -> None:
        known = {token.content for token in engine.get_added_tokens_decoder().values()}
        listed = {i: {"content": text} for text, i in self._files.json("added_tokens.json").items()}
        listed |= {int(i): x for i, x in self.settings.get("added_tokens_decoder", {}).items()}
        for _, fields in sorted(listed.items()):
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

        if kind == "Bert" and isinstance(model, models.WordPiece):
            engine.normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
                strip_accents=settings.get("strip_accents"),
                lowercase=settings.get("do_lower_case", True),
            )
            engine.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
            framing = processors.BertProcessing(special("sep_token"), special("cls_token"))
            engine.post_processor = framing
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
            if kind != "XLMRoberta":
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
            return (self._files.folder / "chat_template.jinja").read_text(encoding="utf-8")
        template = self.settings.get("chat_template")
        if isinstance(template, list):
            template = next((x["template"] for x in template if x["name"] == "default"), None)
        return template or None


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])
