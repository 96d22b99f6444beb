"""Small random checkpoints and their tokenizers, made and saved by transformers."""

import functools
import io
import json
import tempfile
import warnings
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers
from support import word_pairs, word_pieces

from keras_xformer.pretrained.families import FAMILIES

TEXT_FAMILIES = [kind for kind, family in FAMILIES.items() if family.reads == "text"]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

TEXTS = ["The big cat, and the red dog!", "house", "Größe: 12 small cats? Yes."]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_SOURCES, _TARGETS = word_pairs(100)
_CORPUS = [*_SOURCES, *_TARGETS, *TEXTS * 5, "user assistant system"]
_HOME = tempfile.TemporaryDirectory()


def _bytes(before=(), after=()):
    engine = tokenizers.ByteLevelBPETokenizer()
    engine.train_from_iterator(_CORPUS, 300, show_progress=False)
    model = json.loads(engine.to_str())["model"]
    pieces = [*before, *model["vocab"], *after]
    return {"vocab": {x: i for i, x in enumerate(pieces)}, "merges": [*map(tuple, model["merges"])]}


def sentencepiece_model(texts, size=60, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def _unigram(*specials):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(sentencepiece_model(_CORPUS))
    pieces = [(x.piece, x.score) for x in model.pieces[3:]]
    return {
        "vocab": [*((token, 0.0) for token in specials), *pieces],
        "_spm_precompiled_charsmap": model.normalizer_spec.precompiled_charsmap,
    }


def _marian(folder):
    pieces = ["</s>", "<unk>", ">>de<<"]
    for name, texts in (("source", _SOURCES + TEXTS), ("target", _TARGETS)):
        model = sentencepiece_model(texts)
        (folder / f"{name}.spm").write_bytes(model)
        reader = sentencepiece.SentencePieceProcessor(model_proto=model)
        pieces += map(reader.id_to_piece, range(3, len(reader)))
    ids = {piece: i for i, piece in enumerate([*dict.fromkeys(pieces), "<pad>"])}
    (folder / "vocab.json").write_text(json.dumps(ids))
    paths = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    return transformers.MarianTokenizer(*paths)


def _from_byte_pairs(kind, folder):
    """transformers converts the sentencepiece model."""
    if kind == "Gemma":
        options = {"byte_fallback": True, "add_dummy_prefix": False, "user_defined_symbols": ["\n"]}
        ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
        pieces = {"bos_piece": "<bos>", "eos_piece": "<eos>", "control_symbols": ["<mask>"]}
        model = sentencepiece_model(_CORPUS, 330, model_type="bpe", **options, **ids, **pieces)
        (folder / "tokenizer.model").write_bytes(model)
        return transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True)
    path = folder / "sentencepiece.bpe.model"
    path.write_bytes(sentencepiece_model(_CORPUS, 70, model_type="bpe"))
    if kind == "Nllb":
        codes = ["deu_Latn", "eng_Latn", "fra_Latn"]
        return transformers.NllbTokenizer.from_pretrained(folder, extra_special_tokens=codes)
    reader = sentencepiece.SentencePieceProcessor(str(path))
    pieces = [
        "<s>",
        "<pad>",
        "</s>",
        "<unk>",
        *sorted(map(reader.id_to_piece, range(3, len(reader)))),
    ]
    (folder / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(pieces)}))
    return transformers.M2M100Tokenizer(str(folder / "vocab.json"), str(path))


def _tokenizer(kind, folder):
    roberta = ("<s>", "<pad>", "</s>", "<unk>")
    match kind:
        case "bert" | "distilbert":
            pieces = word_pieces(_CORPUS, 120)
            return transformers.BertTokenizer(pieces, do_lower_case=kind != "bert")
        case "roberta" | "bart":
            return transformers.RobertaTokenizer(**_bytes(roberta, ["<mask>"]))
        case "mpnet":
            pieces = [*roberta, *word_pieces(_CORPUS, 120), "<mask>"]
            return transformers.MPNetTokenizer({x: i for i, x in enumerate(pieces)})
        case "modernbert":
            own = transformers.RobertaTokenizer(**_bytes(after=[*roberta, "<mask>"]))
            roles = {x: str(getattr(own, x)) for x in ("cls_token", "sep_token", "pad_token")}
            return transformers.PreTrainedTokenizerFast(
                tokenizer_object=own.backend_tokenizer, mask_token="<mask>", **roles
            )
        case "qwen2" | "qwen3":
            return transformers.Qwen2Tokenizer(
                **_bytes(after=["<|endoftext|>", "<|start|>", "<|end|>"]),
                eos_token="<|end|>",
                chat_template=TEMPLATE,
            )
        case "gemma3_text" | "nllb" | "m2m_100":
            names = {"gemma3_text": "Gemma", "nllb": "Nllb", "m2m_100": "M2M100"}
            return _from_byte_pairs(names[kind], folder)
        case "xlm-roberta":
            return transformers.XLMRobertaTokenizer(**_unigram(*roberta))
        case "gpt2":
            return transformers.GPT2Tokenizer(**_bytes(after=["<|endoftext|>"]))
        case "llama":
            return transformers.GPT2Tokenizer(
                **_bytes(["<|endoftext|>", "<|start|>", "<|end|>"]),
                bos_token="<|start|>",
                eos_token="<|end|>",
                pad_token="<|end|>",
                chat_template=TEMPLATE,
            )
        case "t5":
            return transformers.T5Tokenizer(
                **_unigram("<pad>", "</s>", "<unk>"), extra_ids=2, clean_up_tokenization_spaces=True
            )
    return _marian(folder)


_BERT = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 40,
    "max_position_embeddings": 42,
}
_BART = {
    "d_model": 24,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 28,
    "max_position_embeddings": 64,
}
_LLAMA = (
    _BERT
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 10}
    | {"max_position_embeddings": 128}
)
_VIT = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4}
_SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
_SIZES = {
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1},
    "xlm-roberta": _BERT | {"type_vocab_size": 1},
    "distilbert": {"dim": 24, "n_layers": 2, "n_heads": 3, "hidden_dim": 40},
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 64},
    "mpnet": _BERT | {"max_position_embeddings": 162},
    "modernbert": _BERT | {"local_attention": 6, "max_position_embeddings": 200},
    "llama": _LLAMA,
    "qwen2": _LLAMA | _SLIDING,
    "qwen3": _LLAMA | _SLIDING | {"tie_word_embeddings": True},
    "gemma3_text": _LLAMA
    | {"sliding_window": 4, "sliding_window_pattern": 2, "query_pre_attn_scalar": 7}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "max_position_embeddings": 32},
    "m2m_100": _BART,
    "nllb": _BART,
    "t5": {"d_model": 24, "d_kv": 7, "d_ff": 40, "num_layers": 2, "num_heads": 3}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10},
    "vit": _VIT | {"image_size": 16, "intermediate_size": 40},
    "dinov2": _VIT | {"image_size": 28, "mlp_ratio": 2},
    "bart": _BART,
    "marian": _BART | {"scale_embedding": True, "activation_function": "swish"},
}
_MODELS = {
    **dict.fromkeys(("gpt2", "llama", "qwen2", "qwen3", "gemma3_text"), "ForCausalLM"),
    **dict.fromkeys(("t5", "bart", "marian", "m2m_100", "nllb"), "ForSeq2SeqLM"),
}


_IMAGE_PROCESSORS = {
    "vit": {"size": 16, "image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.2]},
    "dinov2": {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 15},
        "crop_size": {"height": 12, "width": 13},
    },
}


def _image_processor(kind, folder):
    """Its file leaves most settings to transformers' defaults, as older ones do."""
    (folder / "preprocessor_config.json").write_text(json.dumps(_IMAGE_PROCESSORS[kind]))
    return image_processor_of(folder, kind)


def image_processor_of(folder, kind):
    """transformers' own, on Pillow."""
    name = "ViTImageProcessorPil" if kind == "vit" else "BitImageProcessorPil"
    return getattr(transformers, name).from_pretrained(folder)


def _saved_tokenizer(kind, folder):
    """With the settings of a config that follow from it."""
    with warnings.catch_warnings(action="ignore"):  # Marian asks for a package that it never uses.
        _tokenizer(kind, folder).save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = {f"{x}_token_id": getattr(tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad")}
    if kind in ("t5", "marian"):
        ids["decoder_start_token_id"] = tokenizer.pad_token_id
    size = len(tokenizer) + (4 if kind == "t5" else 0)  # T5 has ids that no piece stands for.
    if kind == "m2m_100":  # Its language codes and some spare ids are not counted.
        size = max(tokenizer.lang_code_to_id.values()) + 9
    return tokenizer, ids | {"vocab_size": size}


def checkpoint(kind, head="", generation=None, **settings):
    """A folder, and the model and the tokenizer or image processor that transformers loads."""
    return _checkpoint(kind, head, json.dumps([generation or {}, settings]))


@functools.cache
def _checkpoint(kind, head, options):
    generation, settings = json.loads(options)
    folder = Path(tempfile.mkdtemp(dir=_HOME.name))
    if kind in _IMAGE_PROCESSORS:
        tokenizer, sizes = _image_processor(kind, folder), {}
    else:
        tokenizer, sizes = _saved_tokenizer(kind, folder)
    config = transformers.AutoConfig.for_model(
        kind.replace("nllb", "m2m_100"), **_SIZES[kind] | sizes | settings
    )
    auto = getattr(transformers, f"AutoModel{head or _MODELS.get(kind, '')}")
    torch.manual_seed(0)
    model = auto.from_config(config)
    with torch.no_grad():  # No bias is left at 0 and no gain at 1, where a mistake could hide.
        if kind == "t5" and not config.scale_decoder_outputs:
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        for name, weight in model.named_parameters():
            if weight.requires_grad and not (kind == "marian" and "embed_positions" in name):
                gain = weight.ndim == 1 and name.endswith("weight")
                weight.normal_(float(gain), 0.1 if weight.ndim == 1 else 0.3)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_(0, 0.3)
    if generation:
        model.generation_config.update(**generation)
    model.save_pretrained(folder)
    return folder, auto.from_pretrained(folder).requires_grad_(False), tokenizer


def edited_copy(folder, destination, name="config.json", **changes):
    """A copy of a checkpoint with these changes to one of its JSON files."""
    destination.mkdir(exist_ok=True)
    for file in folder.iterdir():
        (destination / file.name).write_bytes(file.read_bytes())
    path = destination / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return destination


def generated(model, tokenizer, texts, **options):
    """transformers' new ids for each text, run alone."""
    rows = []
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt")
        skipped = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
        rows.append(model.generate(**inputs, **options)[0, skipped:].tolist())
    return rows


def pipeline_entities(model, tokenizer, texts):
    """transformers' spans, labels and scores."""
    tag = transformers.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="first")
    return [[(x["start"], x["end"], x["entity_group"], x["score"]) for x in tag(t)] for t in texts]
