"""Results on standard output, and progress on standard error."""

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keras_xformer._progress import paused
from keras_xformer._terminal import escaped, printable
from keras_xformer.data.output import staged


def emit(lines: Iterable[str]) -> None:
    """Write lines of results."""
    write("".join(f"{line}\n" for line in lines))


def write(text: str) -> None:
    """Write to standard output now, in UTF-8 whatever the locale. A terminal gets escapes."""
    may_be_seen = sys.stdout.isatty() or not sys.stdout.seekable()  # A pipe may end on the screen.
    with paused() if may_be_seen else contextlib.nullcontext():
        sys.stdout.flush()
        sys.stdout.buffer.write((escaped(text) if sys.stdout.isatty() else text).encode())
        sys.stdout.buffer.flush()


def write_result(text: str, output: Path | None) -> None:
    """Write a command's one result to its `--output`, whole or not at all, or else `write` it."""
    if not output:
        write(text)
        return
    with staged(output) as temporary:
        temporary.write_bytes((escaped(text) if output.is_char_device() else text).encode())
    say(f"Wrote {output}.")


def report(scores: dict[str, Any]) -> list[str]:
    """Scores as lines: a table by class, if they have one, and then the totals."""
    lines = []
    if classes := {printable(label): x for label, x in scores.get("classes", {}).items()}:
        width = max(map(len, classes))
        lines.append(f"{'':{width}}  precision  recall      f1  support")
        for label, x in classes.items():
            figures = f"{x['precision']:9.3f}  {x['recall']:6.3f}  {x['f1']:6.3f}  {x['support']:7}"
            lines.append(f"{label:{width}}  {figures}")
        lines.append("")
    totals = (f"{name} {value:.4g}" for name, value in scores.items() if name != "classes")
    return [*lines, "  ".join(totals)]


def say(message: str, end: str = "\n", dim: bool = False) -> None:
    """Write a line of progress. Only a terminal can dim it."""
    text = escaped(message)
    with paused():
        sys.stderr.write((f"\x1b[2m{text}\x1b[0m" if dim and sys.stderr.isatty() else text) + end)
        sys.stderr.flush()


def say_truncated(count: int) -> None:
    """If any text was."""
    if count:
        say(f"Texts cut to the model's length: {count:,}.")
