"""The layouts that other tools write, recognised by their structure. To add one, add a row."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from keras_xformer.data.columns import as_number
from keras_xformer.data.formats import Record
from keras_xformer.data.parts import SPLIT_TITLE

LABEL = "label labels category categories class intent tags topic sentiment target gold_label cats"

_VERDICT = "answer"  # Prodigy's key.
_VERDICTS = ("accept", "reject", "ignore")
_NO_LABELS = ("", "id", "index", "text", "comment_text")


class KnownLayout(NamedTuple):
    """One tool's records.

    Attributes:
        name: As the reader reports it.
        kinds: The kinds of example that it holds, as in `Wanted.kind`.
        fits: Whether a record has it. Every record of a file must.
        convert: The fields that it adds to a record, or None to leave the record out.
        columns: The fields to read, from the names of all. By default the usual names decide.
        absorbed: A pattern for the fields that `convert` reads or adds, which count as used.
        unless_asked: A field that a caller would not ask for if the layout were meant.
    """

    name: str
    kinds: tuple[str, ...]
    fits: Callable[[Record], bool]
    convert: Callable[[Record], Record | None] = lambda record: {}
    columns: Callable[[list[str]], list[str] | None] = lambda keys: None
    absorbed: str = "(?!)"
    unless_asked: str | None = None


def _instruction(record: Record) -> Record:
    """Alpaca's names, Dolly's and LLaMA-Factory's. A record's own messages are kept."""
    filled = {key: value for key, value in record.items() if value and value == value}  # Not NaN.
    parts = (filled.get("instruction"), filled.get("input") or filled.get("context"))
    prompt = "\n\n".join(str(part) for part in parts if part)
    reply = record.get("output", record.get("response"))
    history = filled["history"] if isinstance(filled.get("history"), list) else []
    messages = [{"role": "system", "content": filled["system"]}] if "system" in filled else []
    for turn in [*history, [prompt, reply]]:
        question, answer = turn if isinstance(turn, list) and len(turn) == 2 else (turn, None)
        messages += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    own = filled.get("messages") or filled.get("conversations")
    return {"instruction and input": prompt, "output": reply, "messages": own or messages}


def _has_verdict(record: Record) -> bool:
    is_annotation = record.keys() & {"label", "accept", "spans", "tokens", "_input_hash"}
    return "text" in record and record.get(_VERDICT) in _VERDICTS and bool(is_annotation)


def _verdict(record: Record) -> Record | None:
    if record[_VERDICT] != "accept":
        return None
    if isinstance(record.get("accept"), list):  # The options that were chosen.
        return {"label": record["accept"]}
    return {"spans": record.get("spans") or []} if "label" not in record else {}


def _annotated(record: Record) -> Record | None:
    """Of Label Studio's annotations of a task, the ground truth, or else the last not skipped."""
    done = [x for x in record["annotations"] if not x.get("was_cancelled")]
    done = [x for x in done if x.get("ground_truth")] or done
    if not done:
        return None
    values = [result.get("value", {}) for result in done[-1].get("result") or []]
    added = {key.lower(): value for key, value in record["data"].items()}
    choices = [choice for value in values for choice in value.get("choices", [])]
    added["label"] = choices if choices[1:] else "".join(map(str, choices))
    return added | {"entities": [value for value in values if "start" in value]}


@functools.lru_cache(16)  # Most records have the same keys.
def _label_columns(*keys: str) -> list[str]:
    return [key for key in keys if key not in _NO_LABELS and not SPLIT_TITLE.fullmatch(key)]


def _has_label_columns(record: Record) -> bool:
    keys = _label_columns(*record)
    are_flags = all(as_number(record[key]) in (0, 1) for key in keys)
    has_text = "text" in record or "comment_text" in record
    return has_text and are_flags and len(keys) > 1 and not {*LABEL.split()} & {*keys}


def _flagged(record: Record) -> Record:
    return {"labels": [x for x in _label_columns(*record) if as_number(record[x])]}


LAYOUTS = [
    KnownLayout(
        "a column for each label", ("classes",), _has_label_columns, _flagged, absorbed=".*"
    ),
    KnownLayout(
        "translations by language",
        ("pairs",),
        lambda record: isinstance(record.get("translation"), dict),
        columns=lambda keys: [key for key in keys if key.startswith("translation.")],
    ),
    KnownLayout(
        "Alpaca's instructions",
        ("pairs", "conversations"),
        lambda record: "instruction" in record and bool({"output", "response"} & record.keys()),
        _instruction,
        lambda keys: ["instruction and input", "output"],
        "instruction|input|context|response|history|messages",
    ),
    KnownLayout(
        "Prodigy's annotations",
        ("classes", "entities"),
        _has_verdict,
        _verdict,
        absorbed="answer|accept",
        unless_asked="answer",
    ),
    KnownLayout(
        "Label Studio's tasks",
        ("classes", "entities"),
        lambda x: isinstance(x.get("data"), dict) and isinstance(x.get("annotations"), list),
        _annotated,
        absorbed="annotations|data|data.text|entities|label",
    ),
]
