"""What a checkpoint declares only in its model card or its name."""

import re
from collections.abc import Collection
from typing import Any

from keras_xformer.inputs.prompts import E5_PROMPTS, INSTRUCTION
from keras_xformer.pretrained.families.family import Config
from keras_xformer.pretrained.files import Files

_SQUAD_2 = re.compile(r"squad[-_ ]?v?2(?!\d)", re.IGNORECASE)
_E5 = re.compile(r"(?<![a-z0-9])e5-(small|base|large)", re.IGNORECASE)


def declared_arguments(files: Files, config: Config, unset: Collection[str]) -> dict[str, Any]:
    """Values for some of a task's settings that neither the caller nor another file has given."""
    if "no_answer" in unset and _knows_no_answer(files, config):
        return {"no_answer": True}
    return _prompts(files, config) if "prompts" in unset else {}


def _knows_no_answer(files: Files, config: Config) -> bool:
    """Whether it was trained on SQuAD 2, or on other data with unanswerable questions."""
    if config.get("version_2_with_negative") is True:
        return True
    metadata = files.card().partition("\n---")[0]
    datasets = re.search(r"^datasets:.*(\n[ -].*)*", metadata, re.MULTILINE)
    names = [*_names(files, config), str(config.get("finetuning_task")), datasets and datasets[0]]
    return any(_SQUAD_2.search(name or "") for name in names)


def _prompts(files: Files, config: Config) -> dict[str, Any]:
    """E5's. Its card gives the query's prompt to any text that is not searched among."""
    card = files.card()
    names = [name.lower() for name in _names(files, config) if _E5.search(name)]
    if files.has("config_sentence_transformers.json"):  # It may have been tuned without prompts.
        names = []
    if "Instruct: {task" in card or any("instruct" in name for name in names):
        return {"prompts": {"query": INSTRUCTION}}
    is_quoted = all(re.search(f"[\"'`]{prompt}", card) for prompt in E5_PROMPTS.values())
    return {"prompts": E5_PROMPTS, "default_prompt": "query"} if names or is_quoted else {}


def _names(files: Files, config: Config) -> list[str]:
    """Its own, and that of the checkpoint that it was saved from."""
    return [*files.names(), str(config.get("_name_or_path")).rstrip("/").rpartition("/")[2]]
