"""The supported families, by the `model_type` in their config."""

from typing import Any

from keras_xformer.pretrained.families import bart, bert, gemma, gpt2, llama, modernbert, t5
from keras_xformer.pretrained.families.family import Config, Family

FAMILIES: dict[str, Family] = {
    "bart": bart.BART,
    "bert": bert.BERT,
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
    "xlm-roberta": bert.XLM_ROBERTA,
}

# Settings that describe a checkpoint's head or its files, and not its network.
OUTDATED = """
    id2label label2id num_labels _num_labels problem_type finetuning_task task_specific_params
    sentence_transformers sbert_ce_default_activation_function torch_dtype _name_or_path
""".split()


def with_head(given: dict[str, Any], head_config: dict[str, Any]) -> dict[str, Any]:
    """What a `config.json` holds, with these settings in place of those of its own head."""
    return {key: value for key, value in given.items() if key not in OUTDATED} | head_config


def read_config(given: Any) -> tuple[Family, Config]:
    """From what a `config.json` holds. A setting whose value we do not implement is refused."""
    kind = given.get("model_type") if isinstance(given, dict) else None
    if kind not in FAMILIES:
        raise ValueError(f"Its family, {kind!r}, is not one of {', '.join(FAMILIES)}.")
    family = FAMILIES[kind]
    config = Config({**family.defaults, **given})
    for key in ("auto_map", "quantization_config", "pruned_heads"):  # The first is remote code.
        if config.get(key):
            config.refuse(key)
    for key, value in family.fixed.items():
        if config.get(key) not in (None, value):
            config.refuse(key)
    return family, config
