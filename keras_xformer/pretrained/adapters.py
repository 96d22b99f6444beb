"""PEFT's LoRA adapters, merged into their checkpoint's weights as those are read."""

import re
from typing import Any

from keras_xformer.pretrained.families.family import LM_HEAD, Config, Family, Head
from keras_xformer.pretrained.files import ADAPTER, ADAPTER_WEIGHTS, Files
from keras_xformer.pretrained.kinds import check_each, check_kind
from keras_xformer.pretrained.vocabularies import Vocabulary
from keras_xformer.pretrained.weight_tables import Array
from keras_xformer.pretrained.weights import Tensors, Update, read_tensor, shapes_in

PEFT_PREFIX = "base_model.model."  # Of every tensor's name.
# By PEFT's `task_type`: how the name of transformers' class ends.
ARCHITECTURES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
# With any of these, the update is not just the product of two matrices.
_VARIANTS = """
    use_dora use_qalora use_bdlora lora_bias layer_replication target_parameters
    alora_invocation_tokens arrow_config kasa_config monteclora_config
""".split()
# The other ways to begin an adapter also change the weights under it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?")
# PEFT wraps what it adapts. It keeps the frozen module under one of the first two names.
_FROZEN = re.compile(r"\.(base_layer|original_module)\.")
_WRAPPER = re.compile(r"(\.token_adapter)?\.(base_layer|original_module|modules_to_save)\.")
_ROWS = ".token_adapter.trainable_tokens_delta"  # They replace rows, despite the name.
_SAVE_EMBEDDINGS = "Resize the embeddings in PEFT, and save with `save_embedding_layers=True`."


class Adapter:
    """That of `Files` which have a `base`."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._settings = settings = files.json(ADAPTER)
        _check_kinds(settings)
        unsupported = [key for key in _VARIANTS if settings.get(key)]
        if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
            unsupported.append("init_lora_weights")
        if settings.get("peft_type") != "LORA":
            unsupported.append("peft_type")
        if unsupported:
            raise ValueError(
                f"Its {ADAPTER} sets {unsupported[-1]} to {settings.get(unsupported[-1])!r:.60}, "
                "which is not supported. Merge it with PEFT's merge_and_unload, and save that."
            )
        self._path = files.adapter_weights()
        self._shapes = shapes_in(self._path)
        self._keys = {key.removeprefix(PEFT_PREFIX): key for key in self._shapes}

    def add_head_to(self, config: Config, family: Family, arguments: dict[str, Any]) -> None:
        """Make the config describe the adapter's head, if it has one.

        PEFT stores no names for its outputs. So `labels` in a list name them, and make no new head.
        """
        ending = ARCHITECTURES.get(self._settings.get("task_type"))
        if not ending and len(heads := family.heads(config)) == 1:  # PEFT has no type for images.
            ending = next((k for k, x in heads.items() if self._key_of(x)), None)
        if not ending:
            return
        config["architectures"] = [family.name + ending]
        head = family.heads(config).get(ending)
        if not head or (key := self._key_of(head)) is None:
            return
        count, labels = len(read_tensor(self._path, key)), arguments.get("labels")
        if isinstance(labels, list | tuple) and len(labels) == count:
            config["id2label"] = dict(enumerate(map(str, arguments.pop("labels"))))
        elif len(config.get("id2label") or ()) != count:
            config["id2label"] = {index: f"LABEL_{index}" for index in range(count)}

    def _key_of(self, head: Head) -> str | None:
        """That of the head's last matrix, if the adapter has it."""
        return self._keys.get(f"{head.table.get('head')}.weight")

    def vocabulary_size(self, family: Family, own: int) -> int:
        """The number of ids, which differs from the checkpoint's `own` after tokens were added."""
        embedding = family.embedding_tensor
        for name, key in self._keys.items():
            if _WRAPPER.sub(".", name).removeprefix(f"{family.prefix}.") == embedding:
                return next(iter(self._shapes[key]), own)
        indices = self._settings.get("trainable_token_indices") or []
        lists = indices.values() if isinstance(indices, dict) else [indices]
        return max([own, *(index + 1 for some in lists for index in some)])

    def apply_to(self, tensors: Tensors, family: Family, config: Config) -> None:
        """Its whole tensors replace the checkpoint's, and its rows and factors change those."""
        embedding = family.embedding_tensor
        whole, frozen, rows = dict[str, str](), dict[str, str](), dict[str, Array]()
        factors: dict[tuple[str, bool], dict[str, Any]] = {}
        for name, key in self._keys.items():
            if found := _FACTOR.fullmatch(name):
                pair = factors.setdefault((found[1], bool(found[2])), {})
                pair[found[3]] = read_tensor(self._path, key)
            elif name.endswith(_ROWS):
                rows[name.removesuffix(_ROWS)] = read_tensor(self._path, key)
            else:
                kind = frozen if _FROZEN.search(name) else whole
                kind[tensors.name_of(_WRAPPER.sub(".", name))] = key

        # The checkpoint's weights as they were in training, to which the output is still tied.
        is_tied = family.shape != "encoder" and LM_HEAD not in tensors
        for name, key in frozen.items():
            tensors.put(name, self._path, key)
        modules = [*rows, *(module for module, _ in factors)]
        changed = {*whole, *(tensors.name_of(f"{module}.weight") for module in modules)}
        if is_tied and changed & {embedding, LM_HEAD}:
            tensors.untie(embedding, LM_HEAD)
        for name, key in whole.items():
            tensors.put(name, self._path, key)
        for head in family.heads(config).values():  # It may hold a tensor under its copy's name.
            for name, copies in head.copies.items():
                for copy in whole.keys() & {*copies} if name not in whole | frozen else ():
                    tensors.put(name, self._path, whole[copy])
        if family.output_bias in tensors:
            tensors.resize(family.output_bias, config["vocab_size"])

        new_rows = {tensors.name_of(f"{x}.weight"): self._rows(x, y) for x, y in rows.items()}
        if is_tied and embedding in new_rows and LM_HEAD not in whole:
            new_rows.setdefault(LM_HEAD, new_rows[embedding])
        for name, (indices, values) in new_rows.items():
            tensors.replace_rows(name, indices, values)
        for name in filter(tensors.__contains__, (embedding, LM_HEAD)):
            if (count := tensors.shape(name)[0]) != config["vocab_size"]:
                raise ValueError(
                    f"It was trained with {config['vocab_size']:,} tokens, but {name} has only the "
                    f"{count:,} of its checkpoint. {_SAVE_EMBEDDINGS}"
                )
        for (module, is_embedding), pair in factors.items():
            if len(pair) < 2:
                raise ValueError(f"Its adapter for {module} has only one of its two matrices.")
            up, down = pair["B"] * self._scale(module, len(pair["A"])), pair["A"]
            update = Update(down.T, up.T) if is_embedding else Update(up, down)
            tensors.adapt(tensors.name_of(f"{module}.weight"), update)

    def check_tokens(self, size: int, usual_class: str) -> None:
        """Each token that its tokenizer adds must have a vector. One that only pads needs none."""
        own, base = (Vocabulary(x, usual_class) for x in (self._files, self._files.base) if x)
        added = own.added_tokens().items() - base.added_tokens().items()
        if lacking := [x for x, i in added if i >= size and x != own.tokens.get("pad_token")]:
            raise ValueError(
                f"Its tokenizer adds {min(lacking)!r:.40}, for which {ADAPTER_WEIGHTS} has no "
                f"vector. {_SAVE_EMBEDDINGS}"
            )

    def _rows(self, module: str, values: Array) -> tuple[list[int], Array]:
        """The trained rows of a table, after their indices. A tied table has those of the first."""
        indices = self._settings.get("trainable_token_indices") or []
        if isinstance(indices, dict):
            own = (some for name, some in indices.items() if module.endswith(name))
            indices = next(own, next(iter(indices.values())))
        if len(indices) != len(values):
            raise ValueError(
                f"Its {ADAPTER} has {len(indices):,} trainable_token_indices, but "
                f"{ADAPTER_WEIGHTS} has {len(values):,} rows for {module}."
            )
        return indices, values

    def _scale(self, module: str, rank: int) -> float:
        if rank != (own := self._setting(module, "rank_pattern", "r")):
            raise ValueError(
                f"Its {ADAPTER} gives {module} the rank {own}, but {ADAPTER_WEIGHTS} has {rank}."
            )
        alpha = self._setting(module, "alpha_pattern", "lora_alpha")
        return float(alpha / (rank**0.5 if self._settings.get("use_rslora") else rank))

    def _setting(self, module: str, by_pattern: str, usual: str) -> Any:
        patterns = (self._settings.get(by_pattern) or {}).items()
        own = (x for pattern, x in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(own, self._settings.get(usual, 8))


def _check_kinds(settings: dict[str, Any]) -> None:
    check_kind(ADAPTER, "r", settings.get("r", 8), "count")
    check_kind(ADAPTER, "lora_alpha", settings.get("lora_alpha", 8), "number")
    check_kind(ADAPTER, "use_rslora", settings.get("use_rslora") or False, "flag")
    for key in ("rank_pattern", "alpha_pattern"):
        check_kind(ADAPTER, key, settings.get(key) or {}, "settings")
        check_each(ADAPTER, key, settings.get(key), "number")
    check_each(ADAPTER, "trainable_token_indices", settings.get("trainable_token_indices"), "index")
