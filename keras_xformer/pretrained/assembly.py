"""Putting a task together from a checkpoint's config, tokenizer and weights."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_xformer.backend.private import zero_kernels
from keras_xformer.models import model_class
from keras_xformer.models.task import Task
from keras_xformer.networks.shapes import Network
from keras_xformer.pretrained.adapters import Adapter
from keras_xformer.pretrained.cards import declared_arguments
from keras_xformer.pretrained.depth import later_tensors, shortened_config
from keras_xformer.pretrained.families import read_config, with_head
from keras_xformer.pretrained.families.family import LM_HEAD, Config, Family, FrontEnd, Head, Plan
from keras_xformer.pretrained.files import ADAPTER, PREPROCESSOR, WEIGHTS, Files
from keras_xformer.pretrained.heads import arguments_to_keep_head, with_head_of
from keras_xformer.pretrained.kinds import check_kind
from keras_xformer.pretrained.search_settings import (
    prefix_settings,
    read_settings,
    search_arguments,
)
from keras_xformer.pretrained.sentence_modules import dense_folders
from keras_xformer.pretrained.sizes import check_outputs, check_sizes
from keras_xformer.pretrained.task_heads import task_head
from keras_xformer.pretrained.vocabularies import declared_languages, read_tokenizer
from keras_xformer.pretrained.weights import Tensors, listed
from keras_xformer.runtime.manifest import MANIFEST, check_version
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.specs.base import TaskSpec

_log = logging.getLogger(__name__)

# How the names of transformers' architectures end that have a head trained for some task.
_TRAINED_HEADS = (
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "ForNextSentencePrediction",
    "ForImageClassification",
)

# A layer on BERT's first token. It is saved with every head, but only some read it.
_POOLER = r"pooler\.dense\..*"
_USUAL_DEPTH = 200  # So many blocks are planned in a moment.


def assemble(files: Files, kind: type[Task] | None, arguments: dict[str, Any]) -> Task:
    """A model of this class, or of the checkpoint's own. `arguments` override the checkpoint."""
    given, kept = files.json("config.json"), files.kept_for_saving()
    if (num_layers := arguments.pop("num_layers", None)) is not None:
        given = shortened_config(given, num_layers)
        kept["config.json"] = json.dumps(given, indent=2).encode()
    manifest = _own_manifest(files)
    saved_task, saved = TASKS.get(manifest.get("task", "")), manifest.get("settings", {})
    head_config = manifest.get("head_config")  # An adapter of ours describes its own head.
    family, config = read_config(with_head(given, head_config) if head_config else given)
    adapter = Adapter(files) if files.base else None
    if adapter and not head_config:
        adapter.add_head_to(config, family.as_encoder or family, arguments)
    if adapter and family.embeddings:
        config["vocab_size"] = size = adapter.vocabulary_size(family, config["vocab_size"])
        kept["config.json"] = json.dumps(given | {"vocab_size": size}, indent=2).encode()
    family, spec = _choose_task(
        family, config, TASKS[kind.task] if kind else saved_task, saved_task
    )
    kind = kind or model_class(spec)
    if family.shape != "encoder" and files.has("modules.json"):
        raise ValueError("It is a sentence-transformers model that is not built on an encoder.")
    front_end = family.front_end and family.front_end(config, files.json(PREPROCESSOR), arguments)
    if front_end:
        kept[PREPROCESSOR] = json.dumps(front_end.preprocessor, indent=2).encode()
    saved, relabelled = saved if spec is saved_task else {}, None
    if spec.new_head_argument in arguments:
        relabelled = _to_keep_head(files, family, config, kind, saved, arguments)
        if relabelled:  # The model is first made with the checkpoint's own labels.
            arguments = {"dtype": arguments["dtype"]} if "dtype" in arguments else {}
        else:
            saved = {}
    head, is_new = _choose_head(family, config, spec, arguments, bool(saved))

    # Settings are refused before a long download, unless only the weights can vouch for them.
    tensors = None
    if adapter or files.has_weights() or max(config[key] for key in family.depths) > _USUAL_DEPTH:
        tensors = _checked_tensors(files, family, config, adapter)
    generation = read_settings(files, config) | prefix_settings(config, arguments.get("prefix"))
    tokenizer = None if front_end else read_tokenizer(files, family, config, generation)
    with _policy(arguments.get("dtype")):
        plan = family.plan(config, tokenizer)
    settings: dict[str, Any] = dict(task_head(spec.name).defaults)
    settings |= {} if tokenizer is None else declared_languages(files, tokenizer, generation)
    if not (is_new or saved):
        settings |= task_head(spec.name).arguments(config, files.json)
        unset = [x for x in kind.settings if x not in arguments and not settings.get(x)]
        settings |= declared_arguments(files, config, unset)
    settings |= head.arguments if head else {}
    settings |= {k: x for k, x in saved.items() if k in (*kind.settings, *kind._model_settings)}
    settings |= front_end.arguments if front_end else {}
    if plan.max_length:
        settings["max_length"] = min(settings.get("max_length", plan.max_length), plan.max_length)
    if family.shape != "encoder":
        given = (arguments.pop(key, None) for key in ("search_options", "search_rules"))
        settings |= search_arguments(generation, family.shape != "decoder", *given)
        settings.setdefault("max_length", config.get("max_position_embeddings"))

    tensors = tensors or _checked_tensors(files, family, config, adapter)
    if head and not is_new and "labels" in settings:
        check_outputs(tensors, str(head.table["head"]), len(settings["labels"]), "config.json")
    modules = [] if head or is_new else _add_modules(files, tensors)
    with _policy(arguments.get("dtype")), zero_kernels():
        network = _network(family, config, plan, tensors, front_end)
    network.mark_second_texts(tokenizer.frame if tokenizer and spec.reads_pairs else None)
    leading: list[Any] = [] if tokenizer is None else [tokenizer]
    model = kind(*leading, network=network, **settings | arguments)
    filled = tensors.fill(model, family.table(plan, network))
    if head:
        filled |= _fill_head(model, head, tensors, is_new)
    elif not is_new:
        filled |= tensors.fill(
            model, dict(zip(model._after_pooling() or (), modules, strict=False))
        )
    tensors.discard(f"{family.derived}|{_POOLER}")
    if num_layers:
        tensors.discard(later_tensors(family, num_layers))
    left_out = [] if head and not (is_new or adapter) else tensors.discard(family.head_tensors)
    tensors.check_all_used()
    if left_out and not saved:
        _log.warning(f"Left out of {files.name}: its head ({listed(left_out, 4)}).")
    if new := [weight.path for weight in model.weights if id(weight) not in filled]:
        _log.warning(f"Newly initialised, and yet to be trained: {listed(new)}.")
    model.has_new_head = bool(new)
    if relabelled:
        model = with_head_of(model, kind, network, relabelled)
    model.fine_tuning_rate = family.rate / plan.width
    model.checkpoint_files.update(kept)
    model.checkpoint_origin.update(files.origin())
    return model


def _own_manifest(files: Files) -> dict[str, Any]:
    """That of `save_pretrained` or `save_adapter`, unless the model has been saved over since."""
    if not (manifest := files.json(MANIFEST)):
        return {}
    check_version(manifest.get("format_version"))
    is_current = manifest.get("config") == files.json(ADAPTER if files.base else "config.json")
    return manifest if is_current else {}


def _to_keep_head(
    files: Files,
    family: Family,
    config: Config,
    kind: type[Task],
    saved: dict[str, Any],
    arguments: dict[str, Any],
) -> dict[str, Any] | None:
    """If the checkpoint's head knows some of the labels, the arguments for `with_head_of`."""
    spec, known, arguments = TASKS[kind.task], saved, dict(arguments)
    if not saved and (own := _own_head(family, config, spec)):
        known = task_head(spec.name).arguments(config, files.json) | dict(own.arguments)
    theirs = family.heads(config).get(spec.architecture or "")
    if arguments.pop("transformers_head", False) and theirs:
        arguments = {**theirs.arguments, **arguments}
    return arguments_to_keep_head(kind, known, arguments) if known else None


def _choose_task(
    family: Family, config: Config, wanted: TaskSpec | None, saved: TaskSpec | None
) -> tuple[Family, TaskSpec]:
    """The `wanted` one, or else the first in the registry that the checkpoint was trained for."""
    if reader := family.as_encoder:
        architecture = (wanted.architecture or "") if wanted else config.architecture
        was_reader = wanted and saved and wanted.shape == saved.shape == reader.shape
        if was_reader or architecture.endswith(tuple(reader.heads(config))):
            family = reader
    possible = [x for x in TASKS.values() if (x.shape, x.reads) == (family.shape, family.reads)]
    if config.architecture.endswith(_TRAINED_HEADS):
        own = [spec for spec in possible if _own_head(family, config, spec)]
    else:
        own = [spec for spec in possible if spec.architecture is None]
    has_heads = bool(family.heads(config))
    if has_heads and len(possible) == 1:
        own = possible
    if not own and not (wanted and has_heads):
        name, advice = config.architecture, ""
        if has_heads:
            advice = " Choose a task for its encoder, as in `kx.Tagger.from_pretrained`."
        if problem := config.get("problem_type"):
            name += f" with problem_type {problem!r}"
        raise ValueError(f"Its architecture, {name}, is not supported.{advice}")
    if wanted and wanted not in possible:
        names = " or ".join(map(_with_article, possible))
        raise ValueError(f"It can be {names}, but not {_with_article(wanted)}.")
    return family, wanted or own[0]


def _with_article(spec: TaskSpec) -> str:
    name = model_class(spec).__name__
    return f"{'an' if name[0] in 'AEIOU' else 'a'} {name}"


def _choose_head(
    family: Family, config: Config, spec: TaskSpec, arguments: dict[str, Any], is_saved: bool
) -> tuple[Head | None, bool]:
    """The family's head, if the model is to have that kind, and whether its head is new."""
    needed, is_asked_for = spec.new_head_argument, arguments.pop("transformers_head", False)
    for name in arguments.keys() - {needed}:
        alike = (x for x in TASKS.values() if x.reads == spec.reads)
        if takers := [model_class(x) for x in alike if x.new_head_argument == name]:
            calls = " or ".join(f"`{kind.__name__}.from_pretrained`" for kind in takers)
            raise ValueError(f"`{name}` are for {calls}.")
    if spec.architecture is None:
        return None, False
    if needed not in arguments:
        if own := _own_head(family, config, spec):
            return own, False
        if is_saved and not config.architecture.endswith(spec.architecture):
            return None, False  # Its head is among sentence-transformers' modules.
        if needed:
            name = _with_article(spec)
            raise ValueError(f"It has no head for {name}. Pass `{needed}` for a new one.")
    head = family.heads(config).get(spec.architecture)
    return head if head and (head.is_default or is_asked_for) else None, True


def _own_head(family: Family, config: Config, spec: TaskSpec) -> Head | None:
    ending = spec.architecture
    if ending and config.architecture.endswith(ending) and task_head(spec.name).can_use(config):
        return family.heads(config).get(ending)
    return None


def _checked_tensors(
    files: Files, family: Family, config: Config, adapter: Adapter | None
) -> Tensors:
    """The checkpoint's, which fit its whole config, with any adapter."""
    tensors = Tensors(files.weight_files(), family.prefix, family.stored_name)
    _, whole = read_config(files.json("config.json"))
    tie_embeddings(family, config, tensors)
    check_sizes(family, whole, tensors)
    if adapter:
        adapter.apply_to(tensors, family, config)
    if adapter and family.embeddings:
        check_sizes(family, Config(whole | {"vocab_size": config["vocab_size"]}), tensors)
        adapter.check_tokens(config["vocab_size"], family.tokenizer_class)
    return tensors


def tie_embeddings(family: Family, config: Config, tensors: Tensors) -> None:
    """Give the embedding its one name, whichever of its copies the checkpoint holds."""
    if not family.embeddings:
        return
    is_tied = family.shape != "encoder" and config["tie_word_embeddings"]
    tensors.unify(*(f"{module}.weight" for module in family.embeddings), *[LM_HEAD] * bool(is_tied))


def _network(
    family: Family, config: Config, plan: Plan, tensors: Tensors, front_end: FrontEnd | None
) -> Network:
    """Outside an encoder, the embedding gives the logits too, unless `LM_HEAD` is apart from it."""
    if front_end:
        return plan.network(front_end.embedding())
    size = config["vocab_size"]
    tie_embeddings(family, config, tensors)
    if family.shape == "encoder":
        return plan.network(keras.layers.Embedding(size, plan.width, "zeros", name="embedding"))
    is_tied = config["tie_word_embeddings"] and LM_HEAD not in tensors
    embedding = keras.layers.ReversibleEmbedding(
        size, plan.width, is_tied, "zeros", name="embedding"
    )
    options = {"use_output_bias": True} if family.output_bias in tensors else {}
    return plan.network(embedding, **options)


def _fill_head(model: Task, head: Head, tensors: Tensors, is_new: bool) -> set[int]:
    """A new head takes what the checkpoint has of the layers before its last, as a pooler."""
    for name, copies in head.copies.items():
        tensors.unify(name, *copies)
        if apart := [copy for copy in copies if copy in tensors]:
            raise ValueError(f"Its weight {apart[0]} is not tied to {name}. That is not supported.")
    table: Mapping[str, Any] = head.table
    if is_new:
        table = {path: x for path, x in table.items() if path != "head" and hasattr(model, path)}
    return tensors.fill(model, table, may_lack=is_new)


def _add_modules(files: Files, tensors: Tensors) -> list[str]:
    """Add the tensors of sentence-transformers' `Dense` modules. Returns their layers' names."""
    layers = []
    for folder in dense_folders(files.json):
        tensors.put_all(files.safetensors_file(f"{folder}/{WEIGHTS}"), f"{folder}.")
        layers.append(f"{folder}.linear")
        name = f"{folder}/config.json"
        if (count := files.json(name).get("out_features")) is not None:
            check_kind(name, "out_features", count, "count")
            check_outputs(tensors, layers[-1], count, name)
    return layers


@contextlib.contextmanager
def _policy(dtype: Any) -> Iterator[None]:
    """Layers that are made inside have this dtype, if one is given."""
    usual = keras.config.dtype_policy()
    keras.config.set_dtype_policy(dtype or usual)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(usual)
