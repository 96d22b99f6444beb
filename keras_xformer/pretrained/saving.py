"""Writing a model as a checkpoint again: its family's weight table, run backwards."""

import contextlib
import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import keras
import numpy as np
import safetensors.numpy

from keras_xformer.backend.devices import is_chief
from keras_xformer.data.output import staged
from keras_xformer.layers.projection import merged_values
from keras_xformer.layers.quantization import quantization_of
from keras_xformer.models.encoder_task import Dense
from keras_xformer.models.task import Task
from keras_xformer.pretrained.families import read_config, with_head
from keras_xformer.pretrained.families.family import LM_HEAD, Config, Family, Head, Plan
from keras_xformer.pretrained.files import ADAPTER, WEIGHTS, files_read
from keras_xformer.pretrained.heads import PLAIN_HEAD
from keras_xformer.pretrained.search_settings import generation_config
from keras_xformer.pretrained.sentence_modules import dense_folders, module_files
from keras_xformer.pretrained.task_heads import task_head
from keras_xformer.pretrained.weight_tables import Array, Table, tensors_of
from keras_xformer.runtime.manifest import FORMAT_VERSION, MANIFEST
from keras_xformer.tasks import TASKS
from keras_xformer.training.finite import check_weights

_log = logging.getLogger(__name__)

Value = TypeVar("Value")
Weights = dict[str, dict[str, Array]]  # By the name of each file, its tensors.


class Layout(NamedTuple):
    """The class of transformers that a model is written as.

    Attributes:
        table: The rows for the model's network.
        head: That class's head, if the model's computes the same.
        ending: How that class's name ends.
    """

    family: Family
    config: Config
    table: Table
    head: Head | None
    ending: str

    @classmethod
    def of(cls, model: Task, given: dict[str, Any]) -> Self:
        """For a model that began as a checkpoint with this `config.json`."""
        spec, (family, config) = TASKS[model.task], read_config(given)
        if family.as_encoder and spec.shape != family.shape:
            family = family.as_encoder
        head = _fitting_head(model, family, config)
        table = family.table(_checked_plan(model, family, config), model.network)
        return cls(
            family, config, table, head, str(spec.architecture) if head else family.architecture
        )

    @property
    def architecture(self) -> str:
        return self.family.name + self.ending

    def named(self, by_name: dict[str, Value]) -> dict[str, Value]:
        """With the names that this class gives. If it has a head, the network is one module."""
        family = self.family
        outer = re.compile("|".join([family.head_tensors, family.output_bias, LM_HEAD]))
        prefix = f"{family.prefix}." if family.prefix and self.ending != "Model" else ""
        return {name if outer.fullmatch(name) else prefix + name: x for name, x in by_name.items()}

    def head_config(self, model: Task) -> dict[str, Any]:
        """What a `config.json` says about this class and its head."""
        own = task_head(model.task).config(model) if self.head else {}
        return {"architectures": [self.architecture], **own}

    def companions(
        self, model: Task, settings: dict[str, Any], values: dict[int, Array], weights: Weights
    ) -> dict[str, Any]:
        """The JSON files for the search, or for sentence-transformers' modules.

        `values` are those that no table has taken. They move to the modules' files in `weights`.
        """
        described = {}
        if self.family.shape != "encoder":
            has_source = self.family.shape != "decoder"
            described["generation_config.json"] = generation_config(model, has_source)
        elif not self.head:
            described = _as_modules(model, settings, values, weights)
        if values:
            left = next(weight.path for weight in model.weights if id(weight) in values)
            raise ValueError(f"The weight {left} has no place in {self.architecture}.")
        return described


def write_checkpoint(model: Task, folder: Path, kept: dict[str, bytes]) -> None:
    """`Task.save_pretrained`. `kept` has the files that describe the model's first checkpoint."""
    check_savable(model, folder)
    _check_folder(folder)
    given = json.loads(kept["config.json"])
    layout, values = Layout.of(model, given), merged_values(model)
    settings = model.stored_settings(*model._model_settings) | model._fold_into(values)
    tensors = tensors_of(
        model, {**layout.table, **(layout.head.table if layout.head else {})}, values
    )
    weights = {WEIGHTS: layout.named(tensors)}

    config = with_head(given, layout.head_config(model)) | {"dtype": "float32"}
    if not layout.head and (theirs := _their_head(model, layout.family, layout.config)):
        # transformers gives a missing head random weights, but refuses one of the wrong shape. A
        # pipeline then tries the config's `architectures`, so there are none.
        weights[WEIGHTS][f"{theirs.table['head']}.weight"] = np.zeros(1, np.float32)
        del config["architectures"]
    if layout.family.shape == "decoder":
        config["tie_word_embeddings"] = LM_HEAD not in tensors
    described = layout.companions(model, settings, values, weights)
    if model.has_tokenizer and model.tokenizer.languages:
        languages = {
            "src_lang": settings["source_language"],
            "tgt_lang": settings["target_language"],
        }
        described["tokenizer_config.json"] = languages
    for name in described.keys() & kept.keys():
        described[name] = json.loads(kept[name]) | described[name]
    described |= {"config.json": config, MANIFEST: manifest(model, settings, config)}
    contents = kept | {name: as_json(x) for name, x in described.items()}
    if model.has_tokenizer and (template := model.tokenizer.chat_template):
        contents["chat_template.jinja"] = template.encode()
    names = sorted([*contents, *weights])
    contents[MANIFEST] = as_json(described[MANIFEST] | {"files": names})
    earlier = _written_earlier(folder, names)
    if is_chief():
        write_folder(folder, "config.json", contents, weights, earlier)


def _written_earlier(folder: Path, names: list[str]) -> list[Path]:
    """A file that a user has added since is not ours to remove, but would change the model."""
    # Any other safetensors file changes nothing.
    files = [x for x in files_read(folder) if x.suffix != ".safetensors" or x.name == WEIGHTS]
    # A folder of format 3 has no list of its files.
    own = json.loads((folder / MANIFEST).read_bytes()).get("files", names) if files else ()
    if added := [x for x in files if x.relative_to(folder).as_posix() not in own]:
        raise FileExistsError(
            f"{added[0]} is not known to be from `save_pretrained`, and would be lost. Move it, or "
            "choose another folder."
        )
    return files


def check_savable(model: Task, folder: Path) -> None:
    """What a checkpoint and an adapter both require."""
    if quantization_of(model):
        raise ValueError("A model cannot be saved for transformers after `quantize`.")
    check_weights(model)
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Give a folder.")


def manifest(model: Task, settings: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Our own settings. They hold for as long as the folder's main file holds this `config`."""
    elsewhere = ("tokenizer_settings", "search_options", "search_rules")  # Other files hold them.
    return {
        "format_version": FORMAT_VERSION,
        "task": model.task,
        "settings": {name: x for name, x in settings.items() if name not in elsewhere},
        "config": config,
    }


def as_json(value: Any) -> bytes:
    """The contents of a file."""
    return json.dumps(value, indent=2).encode()


def _checked_plan(model: Task, family: Family, config: Config) -> Plan:
    """A caller may have named the checkpoint, so its layers are compared with the model's."""
    plan = family.plan(config, model.tokenizer if model.has_tokenizer else None)
    planned = {k: x for k, x in plan.network.keywords.items() if isinstance(x, keras.Layer)}
    embedding = model.network.embedding
    has_same_tokens = not family.embeddings or embedding.input_dim == config["vocab_size"]
    if (
        not has_same_tokens
        or embedding.output_dim != plan.width
        or any(
            _outline(getattr(model.network, name, None)) != _outline(x)
            for name, x in planned.items()
        )
    ):
        raise ValueError(f"The model's network is not like that of this {family.name} checkpoint.")
    return plan


def _outline(stack: Any) -> list[Any]:
    blocks = getattr(stack, "blocks", ())
    return [(x.num_heads, x.normalize_first, x.feed_forward.intermediate_dim) for x in blocks]


def _their_head(model: Task, family: Family, config: Config) -> Head | None:
    return family.heads(config).get(TASKS[model.task].architecture or "")


def _fitting_head(model: Task, family: Family, config: Config) -> Head | None:
    """transformers' head for the task, if the model's computes the same."""
    head = _their_head(model, family, config)
    own = PLAIN_HEAD | model.stored_settings(*model._model_settings)
    if head and all(own[k] == x for k, x in {**PLAIN_HEAD, **head.arguments}.items()):
        return head
    if family.shape == "encoder" and model._after_pooling() is None:
        raise ValueError(f"transformers has no head like this model's for {family.name}.")
    if head:
        _log.warning(
            f"The head of transformers' {family.name} is not like this model's, so the folder is "
            "for sentence-transformers, whose `encode` gives the model's outputs. transformers' "
            "pipelines refuse it. For those, fine-tune with `transformers_head=True`."
        )
    return None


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
    if (folder / ADAPTER).exists():
        raise FileExistsError(f"{folder} holds an adapter. Choose another folder.")
    if files_read(folder) and not (folder / MANIFEST).is_file():
        raise FileExistsError(
            f"{folder} holds a checkpoint that `save_pretrained` did not write. Choose another "
            "folder."
        )


def write_folder(
    folder: Path, main: str, contents: dict[str, bytes], weights: Weights, earlier: list[Path]
) -> None:
    """All is written aside before any file is replaced, and the `main` file moves in last.

    Those of the `earlier` files that are not written again are removed. Others, such as a model
    card, stay.
    """
    names = {folder / name for name in (*contents, *weights)}
    with contextlib.ExitStack() as stack:
        stages: dict[Path, Path] = {}

        def aside(name: str) -> Path:
            path = folder / name
            if path.parent not in stages:
                own = [x for x in names & {*earlier} if x.parent == path.parent]
                # A link may lead into a cache that other checkpoints share.
                stage = staged(path, earlier=own, follow_link=False)
                stages[path.parent] = stack.enter_context(stage).parent
            return stages[path.parent] / path.name

        aside(main)
        for name, data in contents.items():
            aside(name).write_bytes(data)
        for name, tensors in weights.items():
            safetensors.numpy.save_file(tensors, aside(name), {"format": "pt"})
    for path in set(earlier) - names:
        path.unlink(missing_ok=True)
