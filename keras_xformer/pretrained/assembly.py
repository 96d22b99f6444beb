"""Putting a task together from a checkpoint's config, tokenizer and weights."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import keras
from tokenizers import normalizers

from keras_xformer.models import Classifier, LanguageModel, SentenceEncoder, Tagger, Translator
from keras_xformer.models.task import Task
from keras_xformer.pretrained import search_settings
from keras_xformer.pretrained.families import FAMILIES
from keras_xformer.pretrained.families.family import Config, Family
from keras_xformer.pretrained.files import Files
from keras_xformer.pretrained.sentence_settings import lowercases, sentence_settings
from keras_xformer.pretrained.vocabularies import Vocabulary
from keras_xformer.pretrained.weights import Tensors, listed
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.text.chat import ChatFormat
from keras_xformer.text.checkpoint_tokenizer import CheckpointTokenizer

_TASKS: dict[str, Any] = {
    "translate": Translator,
    "generate": LanguageModel,
    "embed": SentenceEncoder,
}

# By how an architecture's name ends: the task that has its head, if one does.
_HEADS: dict[str, type[Task] | None] = {
    "ForSequenceClassification": Classifier,
    "ForTokenClassification": Tagger,
    "ForQuestionAnswering": None,
    "ForMultipleChoice": None,
    "ForNextSentencePrediction": None,
}

# A layer on BERT's first token. It is saved with every head, but only a classifier reads it.
_POOLER = r"pooler\.dense\..*"


def assemble(files: Files, task: Any, arguments: dict[str, Any]) -> Task:
    """`arguments` override what the checkpoint says."""
    family, config = _read_config(files)
    task, keeps_head = _choose_task(family, config, task, "labels" in arguments)
    generation = search_settings.read_settings(files, config)
    tokenizer = _read_tokenizer(files, family, config, generation)
    settings: dict[str, Any] = {}
    heads: dict[str, Any] = {}
    if family.task != "embed":
        # What is given adds to the checkpoint's, but an empty dictionary does without them.
        translating = family.task == "translate"
        options, rules = (arguments.pop(key, None) for key in ("search_options", "search_rules"))
        if options != {}:
            own = SearchOptions().updated(**search_settings.search_options(generation, translating))
            settings["search_options"] = own.updated(**options or {}).as_defaults()
        if rules != {}:
            settings["search_rules"] = search_settings.search_rules(generation, translating)
            settings["search_rules"] |= rules or {}
        settings["max_length"] = config.get("max_position_embeddings")
    elif keeps_head:
        settings, heads = _own_head(family, config, task)
    elif issubclass(task, SentenceEncoder):
        settings = sentence_settings(files)

    tensors = Tensors(files.weight_files(), family.prefix)
    with _policy(arguments.get("dtype")):
        network, table = family.plan(config, tokenizer, tensors)
    if family.classifier and not issubclass(task, Classifier):
        network.separator_id = None  # Only a classifier reads pairs.
    model: Task = task(tokenizer, network=network, **settings | arguments)
    model.fine_tuning_rate = family.rate / network.embedding.output_dim
    model.has_new_head = "labels" in arguments
    filled = tensors.fill(model, {f"network.{path}": x for path, x in table.items()} | heads)
    tensors.discard(f"{family.derived}|{_POOLER}")
    left_out = [] if keeps_head else tensors.discard(family.heads)
    tensors.check_all_used()
    if left_out:
        print(f"Left out of {files.name}: its head ({listed(left_out, 4)}).", file=sys.stderr)
    if new := [weight.path for weight in model.weights if id(weight) not in filled]:
        print(f"Newly initialised, and yet to be trained: {listed(new)}.", file=sys.stderr)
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


def _choose_task(family: Family, config: Config, task: Any, new_head: bool) -> tuple[Any, bool]:
    """The class, and whether it takes the checkpoint's head."""
    architecture = (config.get("architectures") or [""])[0]
    own = next((x for end, x in _HEADS.items() if architecture.endswith(end)), _TASKS[family.task])
    possible = (
        (Classifier, Tagger, SentenceEncoder) if family.classifier else (_TASKS[family.task],)
    )
    if own not in possible and not (task and family.classifier):
        advice = " Choose a task for its encoder, as in `kx.Tagger.from_pretrained`."
        raise ValueError(
            f"Its architecture, {architecture}, is not supported.{advice * bool(family.classifier)}"
        )
    task = task or own
    if not issubclass(task, possible):
        names = " or a ".join(kind.__name__ for kind in possible)
        raise ValueError(f"It can be a {names}, but not a {task.__name__}.")
    has_head = issubclass(task, Classifier | Tagger)
    if new_head and not has_head:
        raise ValueError(
            "`labels` are for `Classifier.from_pretrained` or `Tagger.from_pretrained`."
        )
    if has_head and not new_head and not (own and issubclass(task, own)):
        raise ValueError(f"It has no head for a {task.__name__}. Pass `labels` for a new one.")
    return task, has_head and not new_head


def _own_head(family: Family, config: Config, task: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The task's arguments, and the head's rows of the table."""
    names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(2)}
    labels = [names[key] for key in sorted(names, key=int)]
    if issubclass(task, Tagger):
        return {"labels": labels, "exact_tags": True}, {"head": "classifier"}
    if config.get("problem_type") == "regression":
        config.refuse("problem_type")
    assert family.classifier
    hidden, activation, output = family.classifier
    multi_label = len(labels) == 1 or config.get("problem_type") == "multi_label_classification"
    settings = {"labels": labels, "multi_label": multi_label, "hidden_activation": activation}
    return settings | {"pooling": "first"}, {"hidden": hidden, "head": output}


def _read_tokenizer(
    files: Files, family: Family, config: Config, generation: dict[str, Any]
) -> CheckpointTokenizer:
    vocabulary = Vocabulary(files, config.get("tokenizer_class") or family.tokenizer_class)
    size = config["vocab_size"]
    engine = vocabulary.engine(size)
    if lowercases(files):
        rest = [engine.normalizer] if engine.normalizer else []
        engine.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])

    def find(role: str) -> list[int]:
        """The tokenizer's word goes first: a config's ids are often left from another model."""
        ids = search_settings.as_list(engine.token_to_id(vocabulary.tokens.get(role, "")))
        return ids or search_settings.as_list(config.get(f"{role}_id"))

    ends = search_settings.as_list(generation.get("eos_token_id")) or find("eos_token")
    ends = [i for i in ends if 0 <= i < size] or find("eos_token")
    # A decoder needs no id to be kept for padding, and the one that it names is often a token too.
    pads = [None] if family.task == "generate" else find("pad_token")
    start = generation.get("decoder_start_token_id", config.get("decoder_start_token_id"))
    if not pads or (family.task != "embed" and not ends):
        raise ValueError(f"It names no {'eos' if pads else 'pad'}_token.")
    if family.task == "translate" and start is None:
        raise ValueError("It names no decoder_start_token_id.")
    apart = vocabulary.splits_targets_apart()
    tokenizer = CheckpointTokenizer(
        engine.to_str(),
        size=size,
        pad_id=pads[0],
        start_id=start,
        end_ids=ends,
        chat_template=vocabulary.chat_template() if family.task == "generate" else None,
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
