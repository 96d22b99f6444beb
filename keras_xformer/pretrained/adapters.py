"""PEFT's LoRA adapters, merged into their checkpoint's weights as those are read."""

import re
from typing import Any

from keras_xformer.pretrained.families.family import LM_HEAD, Config, Family
from keras_xformer.pretrained.files import ADAPTER, Files
from keras_xformer.pretrained.weights import Tensors, Update, keys_of, read_tensor

PEFT_PREFIX = "base_model.model."  # Of every tensor's name.
# By PEFT's `task_type`: how the name of transformers' class ends.
ARCHITECTURES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
# With any of these, the update is not just the product of two matrices.
_VARIANTS = """
    use_dora use_qalora use_bdlora lora_bias layer_replication trainable_token_indices
    target_parameters alora_invocation_tokens arrow_config kasa_config monteclora_config
""".split()
# The other ways to begin an adapter also change the weights under it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?")


class Adapter:
    """That of `Files` which have a `base`."""

    def __init__(self, files: Files) -> None:
        self._settings = settings = files.json(ADAPTER)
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
        self._keys = {
            key.removeprefix(PEFT_PREFIX).replace(".base_layer.", "."): key
            for key in keys_of(self._path)
        }

    def add_head_to(self, config: Config, family: Family, arguments: dict[str, Any]) -> None:
        """Make the config describe the adapter's head, if it has one.

        PEFT stores no names for its outputs. So `labels` in a list name them, and make no new head.
        """
        ending = ARCHITECTURES.get(self._settings.get("task_type"))
        if not ending:
            return
        config["architectures"] = [family.name + ending]
        head = family.heads(config).get(ending)
        if not head or (key := self._keys.get(f"{head.table['head']}.weight")) is None:
            return
        count, labels = len(read_tensor(self._path, key)), arguments.get("labels")
        if isinstance(labels, list | tuple) and len(labels) == count:
            config["id2label"] = dict(enumerate(map(str, arguments.pop("labels"))))
        elif len(config.get("id2label") or ()) != count:
            config["id2label"] = {index: f"LABEL_{index}" for index in range(count)}

    def apply_to(self, tensors: Tensors, family: Family) -> None:
        """Its whole tensors replace the checkpoint's, and its factors are added to those."""
        tied = (family.embeddings[0], LM_HEAD.removesuffix(".weight"))
        if family.shape != "encoder" and any(
            tensors.name_of(x).startswith(tied) for x in self._keys
        ):
            tensors.untie(f"{family.embeddings[0]}.weight", LM_HEAD)
        factors: dict[tuple[str, bool], dict[str, Any]] = {}
        for name, key in self._keys.items():
            if found := _FACTOR.fullmatch(name):
                pair = factors.setdefault((found[1], bool(found[2])), {})
                pair[found[3]] = read_tensor(self._path, key)
            else:
                tensors.put(name, self._path, key)
        for (module, is_embedding), pair in factors.items():
            if len(pair) < 2:
                raise ValueError(f"Its adapter for {module} has only one of its two matrices.")
            up, down = pair["B"] * self._scale(module, len(pair["A"])), pair["A"]
            update = Update(down.T, up.T) if is_embedding else Update(up, down)
            tensors.adapt(tensors.name_of(f"{module}.weight"), update)

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self._settings.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, self._settings.get("lora_alpha", 8))
        return float(alpha / (rank**0.5 if self._settings.get("use_rslora") else rank))
