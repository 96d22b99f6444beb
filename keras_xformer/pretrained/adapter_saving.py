"""Writing a model's LoRA adapters and its head in PEFT's layout."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from keras import ops

from keras_xformer.backend.devices import is_chief
from keras_xformer.layers.projection import Projection, projections, without_adapters
from keras_xformer.models.task import Task
from keras_xformer.pretrained.adapters import ARCHITECTURES, PEFT_PREFIX
from keras_xformer.pretrained.assembly import tie_embeddings
from keras_xformer.pretrained.families import OUTDATED, read_config
from keras_xformer.pretrained.files import ADAPTER, ADAPTER_WEIGHTS, PREPROCESSOR, Files, files_read
from keras_xformer.pretrained.heads import head_values
from keras_xformer.pretrained.saving import Layout, as_json, check_savable, manifest, write_folder
from keras_xformer.pretrained.search_settings import read_settings
from keras_xformer.pretrained.vocabularies import read_tokenizer
from keras_xformer.pretrained.weight_tables import Array, Changed, entries, tensors_of
from keras_xformer.pretrained.weights import Tensors
from keras_xformer.runtime.manifest import MANIFEST

# A copy of a checkpoint may differ in these and still compute the same.
_INCIDENTAL = {*OUTDATED, "architectures", "dtype", "transformers_version", "use_cache"}
_TASK_TYPES = {"decoder": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM"}


def write_adapter(model: Task, folder: Path, base: str | os.PathLike[str] | None) -> None:
    """`Task.save_adapter`."""
    check_savable(model, folder)
    earlier = _written_earlier(folder)
    files, revision = _open_base(model, base)
    _check_config(model, files)
    layout = Layout.of(model, files.json("config.json"))
    _check_weights(model, layout, files)

    tensors, settings = _factors(model, layout)
    values = head_values(model)
    own_settings = model.stored_settings(*model._model_settings) | model._fold_into(values)
    head = tensors_of(model, layout.head.table if layout.head else {}, values)
    settings |= _head_settings(model, layout)
    for name, copies in layout.head.copies.items() if layout.head else ():
        head |= dict.fromkeys(copies, head[name]) if name in head else {}
    tensors = {PEFT_PREFIX + name: x for name, x in layout.named(tensors | head).items()}
    weights = {ADAPTER_WEIGHTS: tensors}

    config = {"peft_type": "LORA", "base_model_name_or_path": files.name, "revision": revision}
    config |= settings
    described = {ADAPTER: config, **layout.companions(model, own_settings, values, weights)}
    contents = {name: as_json(x) for name, x in described.items()} | _own_template(model, files)
    if preprocessor := model.checkpoint_files.get(PREPROCESSOR):  # It may have a size of its own.
        contents[PREPROCESSOR] = preprocessor
    if "modules.json" in described:  # sentence-transformers looks for the tokenizer only here.
        contents = {
            k: x for k, x in files.kept_for_saving().items() if k != "config.json"
        } | contents
    names = sorted([*contents, *weights, MANIFEST])
    more = {"head_config": layout.head_config(model), "files": names}
    contents[MANIFEST] = as_json(manifest(model, own_settings, config) | more)
    if taken := [x for x in names if os.path.lexists(folder / x) and folder / x not in earlier]:
        raise FileExistsError(
            f"{folder} holds a {taken[0]} that `save_adapter` did not write. Choose another folder."
        )
    if is_chief():
        write_folder(folder, ADAPTER, contents, weights, earlier)


def _written_earlier(folder: Path) -> list[Path]:
    """The files of an adapter of ours in the folder, unless it has been saved over since."""
    if not folder.exists():
        return []
    files = Files(folder)
    if files.has("config.json"):
        raise FileExistsError(f"{folder} holds a whole checkpoint. Choose another folder.")
    stored = files.json(MANIFEST)
    names = stored.get("files", ()) if stored.get("config") == files.json(ADAPTER) else ()
    return [path for path in files_read(folder) if path.relative_to(folder).as_posix() in names]


def _open_base(model: Task, base: str | os.PathLike[str] | None) -> tuple[Files, str | None]:
    """The checkpoint that the adapter is to name, and its revision."""
    origin: dict[str, Any] = {"name": base} if base else model.checkpoint_origin
    if not origin:
        raise ValueError("The model does not hold its checkpoint's name. Give that as `base`.")
    try:
        files = Files(**origin)
    except OSError as error:
        advice = "" if base else " If it has moved, give its new name as `base`."
        raise OSError(f"Cannot compare the model with its checkpoint. {error}{advice}") from error
    if files.has(ADAPTER) or not files.has("config.json"):
        raise ValueError(f"{files.name} is not a whole checkpoint, so it cannot be the `base`.")
    return files, origin.get("revision")


def _check_config(model: Task, base: Files) -> None:
    """Equal weights are not enough: the depth and settings such as the rotary base count too."""
    if "config.json" not in model.checkpoint_files:  # A file of format 2.
        return
    family, ours = read_config(json.loads(model.checkpoint_files["config.json"]))
    _, theirs = read_config(base.json("config.json"))
    for key in ("model_type", *family.depths, *sorted(ours.keys() - _INCIDENTAL)):
        if key in ours and ours[key] != theirs.get(key, ours[key]):
            advice = "Use `save_pretrained`."
            if key in family.depths:
                advice += " To train adapters on a checkpoint's first blocks, save those first."
            raise ValueError(
                f"The model has {key} {ours[key]!r:.60}, but {base.name} has {theirs[key]!r:.60}, "
                f"so an adapter on that would give other results. {advice}"
            )


def _check_weights(model: Task, layout: Layout, base: Files) -> None:
    """The weights under the adapters must be the checkpoint's, which is read again for this."""
    tensors = Tensors(base.weight_files(), layout.family.prefix, layout.family.stored_name)
    tie_embeddings(layout.family, layout.config, tensors)
    same = tensors.matching(model, layout.table)
    if changed := [x.path for x in without_adapters(model.network) if id(x) not in same]:
        raise ValueError(
            f"{len(changed):,} of the weights under the adapters, such as {changed[0]}, are not "
            f"those of {base.name}, so the adapters alone would give other results. They were "
            "trained too, or earlier adapters were merged into them, or the checkpoint has "
            "changed. Use `save_pretrained`."
        )


def _factors(model: Task, layout: Layout) -> tuple[dict[str, Array], dict[str, Any]]:
    """PEFT's two matrices for each of the checkpoint's modules, and the settings for them."""
    adapted = {id(x.base_kernel): x for x in projections(model.network) if x.lora_enabled}
    modules: dict[str, list[tuple[Projection, Changed]]] = defaultdict(list)
    for variable, source in entries(model, layout.table):
        if isinstance(source, Changed) and id(variable) in adapted:
            module = layout.family.module_name(source.name.removesuffix(".weight"))
            modules[module].append((adapted[id(variable)], source))
    tensors = {}
    for name, parts in modules.items():
        tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"] = _joined(parts)
    counts = layout.named({name: len(parts) for name, parts in modules.items()})
    fused = {name: count for name, count in counts.items() if count > 1}
    rank, alpha = int(model.lora_rank or 0), np.asarray(model.lora_alpha).item()
    # Names in a list match at the ends of longer ones. So PEFT would put the adapters of a bare
    # encoder on a class with a random head, where it refuses a pattern for whole names.
    is_bare = layout.ending == "Model"
    return tensors, {
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": "|".join(map(re.escape, counts)) if is_bare else list(counts),
        # Both grow alike, so that `alpha / rank` stays.
        "rank_pattern": {name: rank * count for name, count in fused.items()},
        "alpha_pattern": {name: alpha * count for name, count in fused.items()},
        "fan_in_fan_out": any(x.inputs_first for parts in modules.values() for _, x in parts),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }


def _joined(parts: list[tuple[Projection, Changed]]) -> tuple[Array, Array]:
    """`(rank, inputs)` and `(outputs, rank)`, of one module.

    Where it fuses several projections, their ranks add up, and each writes only its own outputs.
    """
    downs, ups = [], []
    for layer, source in parts:
        down, up = (ops.convert_to_numpy(x) for x in (layer.lora_kernel_a, layer.lora_kernel_b))
        (place, count), units = source.part, up.shape[1]
        downs.append(down.T)
        ups.append(
            np.pad(up.T / source.scale, ((place * units, (count - place - 1) * units), (0, 0)))
        )
    return np.ascontiguousarray(np.vstack(downs)), np.ascontiguousarray(np.hstack(ups))


def _head_settings(model: Task, layout: Layout) -> dict[str, Any]:
    """Those by which PEFT picks transformers' class, and replaces the modules of its head."""
    named = {"base_model_class": layout.architecture, "parent_library": "transformers"}
    if not layout.head and layout.family.reads != "text":  # PEFT's classes for tasks pass on ids.
        return {"task_type": None, "auto_mapping": named}
    if not layout.head:
        return {"task_type": _TASK_TYPES.get(layout.family.shape, "FEATURE_EXTRACTION")}
    names = (x for path, x in layout.head.table.items() if path != "output_bias")
    # PEFT always replaces a `classifier` whole, and cannot replace a module inside that as well.
    modules = {"classifier" if str(x).startswith("classifier.") else str(x) for x in names}
    settings: dict[str, Any] = {"modules_to_save": sorted(modules)}
    for task_type, ending in ARCHITECTURES.items():
        if ending == layout.ending:
            return settings | {"task_type": task_type}
    return settings | {"task_type": None, "auto_mapping": named}


def _own_template(model: Task, base: Files) -> dict[str, bytes]:
    """The file of the chat template, if the model's is not the checkpoint's."""
    if not (model.has_tokenizer and (template := model.tokenizer.chat_template)):
        return {}
    family, config = read_config(base.json("config.json"))
    theirs = read_tokenizer(base, family, config, read_settings(base, config)).chat_template
    return {} if template == theirs else {"chat_template.jinja": template.encode()}
