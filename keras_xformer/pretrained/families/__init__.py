"""The supported families, by the `model_type` in their config."""

from typing import Any

from keras_xformer.pretrained.families import (
    bart,
    bert,
    gemma,
    gpt2,
    llama,
    modernbert,
    t5,
    vit,
    whisper,
)
from keras_xformer.pretrained.families.family import Config, Family
from keras_xformer.pretrained.kinds import Kind, check_each, check_kind

FAMILIES: dict[str, Family] = {
    "bart": bart.BART,
    "bert": bert.BERT,
    "dinov2": vit.DINOV2,
    "distilbert": bert.DISTILBERT,
    "gemma3_text": gemma.GEMMA3,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "m2m_100": bart.M2M100,
    "marian": bart.MARIAN,
    "modernbert": modernbert.MODERNBERT,
    "mpnet": bert.MPNET,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "roberta": bert.ROBERTA,
    "t5": t5.T5,
    "vit": vit.VIT,
    "whisper": whisper.WHISPER,
    "xlm-roberta": bert.XLM_ROBERTA,
}

# Settings that describe a checkpoint's head or its files, and not its network.
OUTDATED = """
    id2label label2id num_labels _num_labels problem_type finetuning_task task_specific_params
    sentence_transformers sbert_ce_default_activation_function torch_dtype _name_or_path
""".split()

_KINDS: dict[type, Kind] = {bool: "flag", int: "count", float: "number", str: "text"}
# Each of these may be null.
_ANY_FAMILY: dict[str, Kind] = {
    **dict.fromkeys(("architectures", "layer_types"), "list"),
    **dict.fromkeys(("id2label", "task_specific_params"), "settings"),
    **dict.fromkeys(("rope_scaling", "rope_parameters"), "settings"),
    **dict.fromkeys(("sliding_window", "max_window_layers", "type_vocab_size"), "index"),
    **dict.fromkeys(("use_sliding_window", "scale_decoder_outputs"), "flag"),
    "max_position_embeddings": "count",
    "attention_dropout": "number",
    "tokenizer_class": "text",
}


def with_head(given: dict[str, Any], head_config: dict[str, Any]) -> dict[str, Any]:
    """What a `config.json` holds, with these settings in place of those of its own head."""
    return {key: value for key, value in given.items() if key not in OUTDATED} | head_config


def read_config(given: Any) -> tuple[Family, Config]:
    """From what a `config.json` holds. A setting whose value we do not implement is refused."""
    kind = given.get("model_type") if isinstance(given, dict) else None
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ValueError(
            f"The model_type in its config.json, {kind!r:.60}, is not one of {', '.join(FAMILIES)}."
        )
    family = FAMILIES[kind]
    config = Config({**family.defaults, **given})
    for key in ("auto_map", "quantization_config", "pruned_heads"):  # The first is remote code.
        if config.get(key):
            config.refuse(key)
    for key, value in family.fixed.items():
        if config.get(key) not in (None, value):
            config.refuse(key)
    _check_kinds(family, config)
    for key, value in family.implied.items():
        config[key] = config.get(key) or value(config)
    for key, whole in family.divisors.items():
        if config[whole] % config[key]:
            raise ValueError(
                f"Its config.json sets {key} to {config[key]:,}, which does not divide {whole}, "
                f"{config[whole]:,}."
            )
    return family, config


def _check_kinds(family: Family, config: Config) -> None:
    """A setting is of its default's kind. Those that give sizes are counts."""
    axes = " ".join(axis for axes in family.sizes.values() for axis in axes)
    counts = {*family.depths, *family.divisors, *filter(str.isidentifier, axes.split())}
    kinds: dict[str, Kind] = dict.fromkeys(counts, "count")
    kinds |= {key: _KINDS[type(value)] for key, value in family.defaults.items()} | _ANY_FAMILY
    for key, value in config.items():
        may_be_null = key in (*family.implied, *_ANY_FAMILY) or kinds.get(key) == "flag"
        if key.endswith("_token_id"):
            check_each("config.json", key, value, "index")
        elif key in kinds and not (value is None and may_be_null):
            check_kind("config.json", key, value, kinds[key])
    if not all(str(key).isdecimal() for key in config.get("id2label") or ()):
        config.refuse("id2label")
