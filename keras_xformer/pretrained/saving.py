"""Writing a model as a checkpoint again: its family's weight table, run backwards."""

import json
import logging
import re
from pathlib import Path
from typing import Any, cast

import keras
import safetensors.numpy

from keras_xformer.backend.devices import is_chief
from keras_xformer.data.output import staged
from keras_xformer.layers.projection import merged_values
from keras_xformer.layers.quantization import quantization_of
from keras_xformer.models.task import Task
from keras_xformer.pretrained.families import read_config
from keras_xformer.pretrained.families.family import LM_HEAD, Config, Family, Head, Plan
from keras_xformer.pretrained.files import WEIGHTS, files_read
from keras_xformer.pretrained.search_settings import generation_config
from keras_xformer.pretrained.weights import Array, tensors_of
from keras_xformer.runtime.manifest import FORMAT_VERSION, MANIFEST
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.sentence_modules import Dense, dense_folders, module_files
from keras_xformer.text.tokenizer import CheckpointTokenizer
from keras_xformer.training.finite import check_weights

_log = logging.getLogger(__name__)

_PLAIN_HEAD = {"hidden_activation": None, "hidden_norm_epsilon": None, "hidden_bias": True}

# Settings of the first checkpoint that describe its head or its files, and not its network.
_OUTDATED = """
    id2label label2id num_labels _num_labels problem_type finetuning_task task_specific_params
    sentence_transformers sbert_ce_default_activation_function torch_dtype _name_or_path
""".split()


def write_checkpoint(model: Task, folder: Path, kept: dict[str, bytes]) -> None:
    """`Task.save_pretrained`. `kept` has the files that describe the model's first checkpoint."""
    if quantization_of(model):
        raise ValueError("A model cannot be saved for transformers after `quantize`.")
    check_weights(model)
    _check_folder(folder)
    spec, given = TASKS[model.task], json.loads(kept["config.json"])
    family, config = read_config(given)
    if family.as_encoder and spec.shape != family.shape:
        family = family.as_encoder
    head = _fitting_head(model, family, config)
    ending = str(spec.architecture) if head else family.architecture
    values = merged_values(model)
    settings = model.stored_settings(*model._model_settings) | model._fold_into(values)
    table = {**family.table(_checked_plan(model, family, config), model.network)}
    tensors = tensors_of(model, table | dict(head.table if head else {}), values)
    weights = {WEIGHTS: _with_prefix(tensors, family) if ending != "Model" else tensors}

    given = {key: value for key, value in given.items() if key not in _OUTDATED}
    given |= {"architectures": [family.name + ending], "dtype": "float32"}
    if family.shape == "decoder":
        given["tie_word_embeddings"] = LM_HEAD not in tensors
    described: dict[str, Any] = {"config.json": given | (spec.head_config(model) if head else {})}
    if family.shape != "encoder":
        described["generation_config.json"] = generation_config(model, family.shape != "decoder")
    elif not head:
        described |= _as_modules(model, settings, values, weights)
    if values:
        left = next(weight.path for weight in model.weights if id(weight) in values)
        raise ValueError(f"The weight {left} has no place in {family.name + ending}.")
    if model.tokenizer.languages:
        languages = {
            "src_lang": settings["source_language"],
            "tgt_lang": settings["target_language"],
        }
        described["tokenizer_config.json"] = languages
    for name in described.keys() & kept.keys() - {"config.json"}:
        described[name] = json.loads(kept[name]) | described[name]
    for name in ("tokenizer_settings", "search_options", "search_rules"):  # Other files hold them.
        settings.pop(name, None)
    described[MANIFEST] = {
        "format_version": FORMAT_VERSION,
        "task": model.task,
        "settings": settings,
        "config": described["config.json"],
    }
    contents = kept | {name: json.dumps(x, indent=2).encode() for name, x in described.items()}
    if template := model.tokenizer.chat_template:
        contents["chat_template.jinja"] = template.encode()
    if is_chief():
        _write(folder, contents, weights)


def _checked_plan(model: Task, family: Family, config: Config) -> Plan:
    """A caller may have named the checkpoint, so its layers are compared with the model's."""
    plan = family.plan(config, cast(CheckpointTokenizer, model.tokenizer))
    planned = {k: x for k, x in plan.network.keywords.items() if isinstance(x, keras.Layer)}
    sizes = (model.network.embedding.input_dim, model.network.embedding.output_dim)
    if sizes != (config["vocab_size"], plan.width) or any(
        _outline(getattr(model.network, name, None)) != _outline(x) for name, x in planned.items()
    ):
        raise ValueError(f"The model's network is not like that of this {family.name} checkpoint.")
    return plan


def _outline(stack: Any) -> list[Any]:
    blocks = getattr(stack, "blocks", ())
    return [(x.num_heads, x.normalize_first, x.feed_forward.intermediate_dim) for x in blocks]


def _fitting_head(model: Task, family: Family, config: Config) -> Head | None:
    """transformers' head for the task, if the model's computes the same."""
    head = family.heads(config).get(TASKS[model.task].architecture or "")
    if head and all(getattr(model, k) == x for k, x in {**_PLAIN_HEAD, **head.arguments}.items()):
        return head
    if family.shape == "encoder" and model._after_pooling() is None:
        raise ValueError(f"transformers has no head like this model's for {family.name}.")
    if head:
        _log.warning(
            f"The head of transformers' {family.name} is not like this model's, so the folder is "
            "for sentence-transformers, whose `encode` gives the model's outputs. For one that "
            "transformers' pipelines open, fine-tune with `transformers_head=True`."
        )
    return None


def _with_prefix(tensors: dict[str, Array], family: Family) -> dict[str, Array]:
    """The names of a model with a head, in which the network is one module."""
    outer = re.compile("|".join([family.head_tensors, family.output_bias, LM_HEAD]))
    prefix = f"{family.prefix}." if family.prefix else ""
    return {name if outer.fullmatch(name) else prefix + name: x for name, x in tensors.items()}


def _as_modules(
    model: Task, settings: dict[str, Any], values: dict[int, Array], weights: dict[str, Any]
) -> dict[str, Any]:
    """sentence-transformers' files. It moves the weights of `Dense` modules into `weights`."""
    activations = model._after_pooling() or {}
    tensors = [tensors_of(model, {path: "linear"}, values) for path in activations]
    layers = [
        Dense(len(own["linear.weight"]), activation, "linear.bias" in own)
        for own, activation in zip(tensors, activations.values(), strict=True)
    ]
    described = module_files(settings, model.network.embedding.output_dim, layers)
    for folder, own in zip(dense_folders(described.get), tensors, strict=True):
        weights[f"{folder}/{WEIGHTS}"] = own
    return described


def _check_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Give a folder.")
    if files_read(folder) and not (folder / MANIFEST).is_file():
        raise FileExistsError(
            f"{folder} holds a checkpoint that `save_pretrained` did not write. Choose another "
            "folder."
        )


def _write(folder: Path, contents: dict[str, bytes], weights: dict[str, dict[str, Array]]) -> None:
    """All is written aside before any file is replaced. Others, such as a model card, stay."""
    earlier = files_read(folder)
    with staged(folder / "config.json") as draft:
        for name in (*contents, *weights):
            (draft.parent / name).parent.mkdir(exist_ok=True)
        for name, data in contents.items():
            (draft.parent / name).write_bytes(data)
        for name, tensors in weights.items():
            safetensors.numpy.save_file(tensors, draft.parent / name, {"format": "pt"})
    for path in set(earlier) - {folder / name for name in (*contents, *weights)}:
        if path.suffix != ".safetensors" or path.name == WEIGHTS:  # Any other is the user's own.
            path.unlink(missing_ok=True)
