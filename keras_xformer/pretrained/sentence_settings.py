"""What a sentence-transformers checkpoint says about pooling, normalising and length."""

from pathlib import Path
from typing import Any

from keras_xformer.pretrained.files import Files

_POOLINGS = {
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("max", "max_tokens"), "max"),
    **dict.fromkeys(("cls", "cls_token"), "first"),
}


def sentence_settings(files: Files) -> dict[str, Any]:
    """Arguments for a `SentenceEncoder`. None at all if it is another kind of checkpoint."""
    modules = files.json("modules.json")
    if not modules:
        return {}
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
        raise ValueError(
            f"Its modules.json lists {', '.join(kinds)}, but only Transformer, Pooling and "
            "Normalize are supported."
        )
    name = f"{Path(modules[1]['path']).name}/config.json"
    pooling = files.json(name)
    modes = [k.removeprefix("pooling_mode_") for k in pooling if "mode_" in k and pooling[k]]
    modes = pooling.get("pooling_mode") or modes
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLINGS:
        raise ValueError(
            f"Its {name} asks for pooling by {mode or 'nothing'}, which is not supported."
        )
    if prompt := files.json("config_sentence_transformers.json").get("default_prompt_name"):
        raise ValueError(f"It sets default_prompt_name to {prompt!r}, which is not supported.")
    settings = {"pooling": _POOLINGS[mode], "normalize": len(kinds) == 3}
    if length := files.json("sentence_bert_config.json").get("max_seq_length"):
        settings["max_length"] = length
    return settings


def lowercases(files: Files) -> bool:
    """Whether text is put in lower case before the tokenizer sees it."""
    return bool(files.json("sentence_bert_config.json").get("do_lower_case"))
