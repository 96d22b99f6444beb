"""The files that sentence-transformers adds to a checkpoint, read and written."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_xformer.models.encoder_task import Dense

ReadJson = Callable[[str], Any]  # From the name of a checkpoint's file to what it holds.

_SETTINGS = "config_sentence_transformers.json"

# Our names, and theirs. The first of each is written, and the others are older.
_POOLINGS = {
    "mean": ("mean", "mean_tokens"),
    "max": ("max", "max_tokens"),
    "first": ("cls", "cls_token"),
    "last": ("lasttoken",),
}
_ACTIVATIONS = {
    "linear": "linear.Identity",
    "tanh": "activation.Tanh",
    "relu": "activation.ReLU",
    "gelu": "activation.GELU",
    "sigmoid": "activation.Sigmoid",
    "silu": "activation.SiLU",
}
_VECTORS = "sentence_embedding"


def read_modules(read: ReadJson) -> dict[str, Any]:
    """A sentence encoder's arguments, or none if the checkpoint has no modules."""
    if not (modules := read("modules.json")):
        return {}
    kinds, folders = [x["type"].rpartition(".")[2] for x in modules], dense_folders(read)
    order = ["Transformer", "Pooling", *["Dense"] * len(folders)]
    if kinds not in (order, [*order, "Normalize"]):
        raise ValueError(
            f"Its modules.json lists {', '.join(kinds)}, but only Transformer, Pooling, Dense and "
            "Normalize are supported, in that order."
        )
    settings = read(_SETTINGS)
    return {
        "pooling": _pooling(f"{Path(modules[1]['path']).name}/config.json", read),
        "dense": [_dense(f"{folder}/config.json", read) for folder in folders],
        "normalize": kinds[-1] == "Normalize",
        "prompts": {name: x for name, x in (settings.get("prompts") or {}).items() if x},
        "default_prompt": _default_prompt(settings),
        "truncate_dim": settings.get("truncate_dim"),
        "similarity": settings.get("similarity_fn_name") or "cosine",
        **_max_length(read),
    }


def read_cross_encoder(config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
    """The arguments of a classifier with one output. The activation may be in three places."""
    settings = read(_SETTINGS)
    if _default_prompt(settings):
        raise ValueError(f"Its {_SETTINGS} gives a cross-encoder a prompt, which is not supported.")
    name = (
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    activation = _activation(name) if name else "sigmoid"
    return {"activation": activation, **(_max_length(read) if name else {})}


def cross_encoder_config(activation: str) -> dict[str, Any]:
    """What its config.json needs for that."""
    return {"sentence_transformers": {"activation_fn": _torch_name(activation)}}


def dense_folders(read: ReadJson) -> list[str]:
    """Those of the `Dense` modules."""
    return [Path(x["path"]).name for x in read("modules.json") if x["type"].endswith(".Dense")]


def module_files(settings: Mapping[str, Any], width: int, dense: Sequence[Dense]) -> dict[str, Any]:
    """By name, the JSON files for a model with these `stored_settings`, which pools its tokens."""
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    kinds += ["Normalize"] if settings.get("normalize") else []
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modes = {f"pooling_mode_{x[-1]}": ours == settings["pooling"] for ours, x in _POOLINGS.items()}
    files: dict[str, Any] = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(zip(kinds, paths, strict=True))
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": width, **modes},
        "sentence_bert_config.json": {"max_seq_length": settings["max_length"]},
        _SETTINGS: {
            "model_type": "SentenceTransformer",
            "prompts": settings.get("prompts", {}),
            "default_prompt_name": settings.get("default_prompt"),
            "similarity_fn_name": settings.get("similarity", "cosine"),
            "truncate_dim": settings.get("truncate_dim"),
        },
    }
    for path, layer in zip(paths[2:], dense, strict=False):
        files[f"{path}/config.json"] = {
            "in_features": width,
            "out_features": layer.units,
            "bias": layer.use_bias,
            "activation_function": _torch_name(layer.activation),
        }
        width = layer.units
    return files


def _pooling(name: str, read: ReadJson) -> str:
    settings = read(name)
    modes = [k.removeprefix("pooling_mode_") for k in settings if "mode_" in k and settings[k]]
    modes = settings.get("pooling_mode") or modes
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if settings.get("include_prompt") is False:
        raise ValueError(f"Its {name} sets include_prompt to false, which is not supported.")
    for ours, theirs in _POOLINGS.items():
        if mode in theirs:
            return ours
    raise ValueError(f"Its {name} asks for pooling by {mode or 'nothing'}, which is not supported.")


def _dense(name: str, read: ReadJson) -> Dense:
    settings = read(name)
    if "out_features" not in settings:
        raise ValueError(f"Its {name}, which describes a Dense module, is missing or damaged.")
    ends = {settings.get(f"module_{end}_name") or _VECTORS for end in ("input", "output")}
    if settings.get("use_residual") or ends != {_VECTORS}:
        raise ValueError(f"Its {name} has a residual, or is not for sentence vectors.")
    activation = _activation(settings.get("activation_function", "Tanh"))
    return Dense(settings["out_features"], activation, settings.get("bias", True))


def _activation(name: str) -> str:
    """A class's name is only looked up, and never imported."""
    for ours, theirs in _ACTIVATIONS.items():
        if name.rpartition(".")[2] == theirs.rpartition(".")[2]:
            return ours
    raise ValueError(f"It names the activation {name!r:.100}, which is not supported.")


def _torch_name(activation: str) -> str:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"sentence-transformers has no activation like {activation!r}.")
    return f"torch.nn.modules.{_ACTIVATIONS[activation]}"


def _default_prompt(settings: Mapping[str, Any]) -> str | None:
    """Its name, unless it is empty."""
    name: str | None = settings.get("default_prompt_name")
    return name if (settings.get("prompts") or {}).get(name) else None


def _max_length(read: ReadJson) -> dict[str, int]:
    length = read("sentence_bert_config.json").get("max_seq_length")
    length = length or read("tokenizer_config.json").get("model_max_length")
    return {"max_length": int(length)} if length else {}
