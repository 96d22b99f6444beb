"""`keras-xformer evaluate MODEL`."""

import json
from typing import Any

import click

from keras_xformer._progress import can_show, showing
from keras_xformer.cli import flags
from keras_xformer.cli.apart import check_standard_output
from keras_xformer.cli.display import emit, report, say, say_truncated
from keras_xformer.cli.flags import as_options, check_suited, read_data, taken, task_flags
from keras_xformer.cli.opening import load_task
from keras_xformer.inputs.texts import truncating
from keras_xformer.tasks import TASKS

_FILES = as_options(task_flags("files"))
_JSON = click.Option(["--json", "as_json"], is_flag=True, help="Write one JSON object.")


@click.command(
    params=[
        flags.MODEL,
        *flags.DATA_OPTIONS,
        *_FILES,
        _JSON,
        *flags.SEARCH_OPTIONS,
        *flags.RUNNING_OPTIONS,
    ]
)
def evaluate(model: str, as_json: bool, batch_size: int, truncate: bool, **options: Any) -> None:
    """Score a model on data in the form that it was trained on.

    MODEL is a .keras file, an export, a Hugging Face folder or a name on the Hub.
    """
    check_standard_output()
    loaded = load_task(model, **options)
    task, search = TASKS[loaded.task], taken(options, flags.SEARCH_OPTIONS)
    check_suited(search, task.score_options, task.name)
    files, form = taken(options, _FILES), task.examples.data_form(loaded)
    data = read_data(task, files, form, use="test", **taken(options, flags.DATA_OPTIONS))
    with showing("Reading"):
        blank = task.examples.count_blank(data)
        total = task.examples.count_scored(data) if can_show() else None
    if blank:
        say(f"Examples left out for being blank on a side: {blank:,}.")
    with showing("Evaluating", total), truncating(truncate) as truncation:
        scores = loaded.score(*data, batch_size=batch_size, **search)
    say_truncated(truncation.count)
    if signature := getattr(scores, "signature", None):
        say(f"BLEU's signature: {signature}")
    emit([json.dumps(scores, allow_nan=False)] if as_json else report(scores))
