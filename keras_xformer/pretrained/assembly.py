"""Putting a task together from a checkpoint's config, tokenizer and weights."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import keras
from tokenizers import normalizers

from keras_xformer.models import model_class
from keras_xformer.models.task import Task
from keras_xformer.pretrained.families import FAMILIES
from keras_xformer.pretrained.families.family import Config, Family, Head
from keras_xformer.pretrained.files import Files
from keras_xformer.pretrained.search_settings import as_list, read_settings, search_arguments
from keras_xformer.pretrained.vocabularies import Vocabulary
from keras_xformer.pretrained.weights import Tensors, listed
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.spec import TaskSpec
from keras_xformer.text.chat import ChatFormat
from keras_xformer.text.tokenizer import CheckpointTokenizer

_log = logging.getLogger(__name__)

# How the names of transformers' architectures end that have a head trained for some task.
_TRAINED_HEADS = (
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "ForNextSentencePrediction",
)

# A layer on BERT's first token. It is saved with every head, but only some read it.
_POOLER = r"pooler\.dense\..*"


def assemble(files: Files, kind: type[Task] | None, arguments: dict[str, Any]) -> Task:
    """A model of this class, or of the checkpoint's own. `arguments` override the checkpoint."""
    family, config = _read_config(files)
    spec = _choose_task(family, config, kind)
    head = _choose_head(family, config, spec, arguments)
    has_new_head = spec.architecture is not None and head is None
    generation = read_settings(files, config)
    tokenizer = _read_tokenizer(files, family, config, generation)
    settings = {} if has_new_head else spec.checkpoint_arguments(config, files.json)
    if head:
        settings |= head.arguments
    if family.shape != "encoder":
        given = (arguments.pop(key, None) for key in ("search_options", "search_rules"))
        settings |= search_arguments(generation, family.shape != "decoder", *given)
        settings["max_length"] = config.get("max_position_embeddings")

    tensors = Tensors(files.weight_files(), family.prefix)
    with _policy(arguments.get("dtype")):
        network, table = family.plan(config, tokenizer, tensors)
    if family.shape == "encoder" and not spec.reads_pairs:
        network.separator_id = None
    model = (kind or model_class(spec))(tokenizer, network=network, **settings | arguments)
    model.fine_tuning_rate = family.rate / network.embedding.output_dim
    model.has_new_head = has_new_head
    rows = {f"network.{path}": source for path, source in table.items()}
    filled = tensors.fill(model, {**rows, **head.table} if head else rows)
    tensors.discard(f"{family.derived}|{_POOLER}")
    left_out = [] if head else tensors.discard(family.head_tensors)
    tensors.check_all_used()
    if left_out:
        _log.warning(f"Left out of {files.name}: its head ({listed(left_out, 4)}).")
    if new := [weight.path for weight in model.weights if id(weight) not in filled]:
        _log.warning(f"Newly initialised, and yet to be trained: {listed(new)}.")
    return model


def _read_config(files: Files) -> tuple[Family, Config]:
    given = files.json("config.json")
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


def _choose_task(family: Family, config: Config, kind: type[Task] | None) -> TaskSpec:
    """That of `kind`, or else the first in the registry that the checkpoint was trained for."""
    possible = [spec for spec in TASKS.values() if spec.shape == family.shape]
    if config.architecture.endswith(_TRAINED_HEADS):
        own = [spec for spec in possible if _own_head(family, config, spec)]
    else:
        own = [spec for spec in possible if spec.architecture is None]
    if not own and not (kind and family.heads):
        name, advice = config.architecture, ""
        if family.heads:
            advice = " Choose a task for its encoder, as in `kx.Tagger.from_pretrained`."
        if problem := config.get("problem_type"):
            name += f" with problem_type {problem!r}"
        raise ValueError(f"Its architecture, {name}, is not supported.{advice}")
    if kind is None:
        return own[0]
    if TASKS[kind.task] not in possible:
        names = " or a ".join(model_class(spec).__name__ for spec in possible)
        raise ValueError(f"It can be a {names}, but not a {kind.__name__}.")
    return TASKS[kind.task]


def _choose_head(
    family: Family, config: Config, spec: TaskSpec, arguments: dict[str, Any]
) -> Head | None:
    """The checkpoint's head, unless the task has none or gets a new one."""
    needed = spec.new_head_argument
    if needed in arguments:
        return None
    for name in arguments:
        if takers := [model_class(x) for x in TASKS.values() if x.new_head_argument == name]:
            calls = " or ".join(f"`{kind.__name__}.from_pretrained`" for kind in takers)
            raise ValueError(f"`{name}` are for {calls}.")
    head = _own_head(family, config, spec)
    if needed and not head:
        name = model_class(spec).__name__
        raise ValueError(f"It has no head for a {name}. Pass `{needed}` for a new one.")
    return head


def _own_head(family: Family, config: Config, spec: TaskSpec) -> Head | None:
    ending = spec.architecture
    if ending and config.architecture.endswith(ending) and spec.can_use_head(config):
        return family.heads.get(ending)
    return None


def _read_tokenizer(
    files: Files, family: Family, config: Config, generation: dict[str, Any]
) -> CheckpointTokenizer:
    vocabulary = Vocabulary(files, config.get("tokenizer_class") or family.tokenizer_class)
    size = config["vocab_size"]
    engine = vocabulary.engine(size)
    if files.json("sentence_bert_config.json").get("do_lower_case"):
        rest = [engine.normalizer] if engine.normalizer else []
        engine.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])

    def find(role: str) -> list[int]:
        """The tokenizer's word goes first: a config's ids are often left from another model."""
        ids = as_list(engine.token_to_id(vocabulary.tokens.get(role, "")))
        return ids or as_list(config.get(f"{role}_id"))

    ends = as_list(generation.get("eos_token_id")) or find("eos_token")
    ends = [i for i in ends if 0 <= i < size] or find("eos_token")
    # A decoder needs no id to be kept for padding, and the one that it names is often a token too.
    pads = [None] if family.shape == "decoder" else find("pad_token")
    start = generation.get("decoder_start_token_id", config.get("decoder_start_token_id"))
    if not pads or (family.shape != "encoder" and not ends):
        raise ValueError(f"It names no {'eos' if pads else 'pad'}_token.")
    if family.shape == "encoder-decoder" and start is None:
        raise ValueError("It names no decoder_start_token_id.")
    apart = vocabulary.splits_targets_apart()
    tokenizer = CheckpointTokenizer(
        engine.to_str(),
        size=size,
        pad_id=pads[0],
        start_id=start,
        end_ids=ends,
        chat_template=vocabulary.chat_template() if family.shape == "decoder" else None,
        named_tokens=vocabulary.tokens,
        target_definition=vocabulary.engine(size, target=True).to_str() if apart else None,
    )
    # Some checkpoints do not list the token that ends a turn. A faulty template fails in `chat`.
    with contextlib.suppress(ValueError):
        if (end := ChatFormat(tokenizer).end_of_turn()) is not None and end not in ends:
            tokenizer.end_ids += (end,)
    return tokenizer


@contextlib.contextmanager
def _policy(dtype: Any) -> Iterator[None]:
    """Layers that are made inside have this dtype, if one is given."""
    usual = keras.config.dtype_policy()
    keras.config.set_dtype_policy(dtype or usual)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(usual)
