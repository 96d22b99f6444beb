"""The hidden folder beside an output, in which it is written first.

A stage holds the output in "new" and, for a moment, the folder that it replaces as "old".
Its writer holds a lock of the same name, by which others tell that it lives.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from keras_xformer.data.locks import InUseError, locked

NEW, OLD = "new", "old"

_STAGE = re.compile(r"(\.staging-\w{8})(\.lock)?")
_MAX_TRIES = 20


@contextlib.contextmanager
def new_stage(parent: Path) -> Iterator[Path]:
    """A stage in this folder, which is removed afterwards."""
    parent.mkdir(parents=True, exist_ok=True)
    _clear_stale_stages(parent)
    with contextlib.ExitStack() as stack:
        for _ in range(_MAX_TRIES):
            stage = parent / f".staging-{secrets.token_hex(4)}"
            with contextlib.suppress(InUseError):  # Another writer is seeing whether it is stale.
                stack.enter_context(_locked(stage))
                break
        else:  # In a folder like /proc, no file can be made, and so each lock seems taken.
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))
        stage.mkdir(mode=0o700)
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        (stage / NEW).mkdir()
        yield stage


def _locked(stage: Path) -> contextlib.AbstractContextManager[bool]:
    return locked(stage.with_name(f"{stage.name}.lock"))


def _clear_stale_stages(parent: Path) -> None:
    """Remove what killed writers have left. What cannot be removed, such as another's, stays."""
    matches = (_STAGE.fullmatch(path.name) for path in parent.glob(".staging-*"))
    for stage in {parent / match[1] for match in matches if match}:
        with contextlib.suppress(OSError), _locked(stage) as is_stale:
            if not is_stale or {x.name for x in stage.iterdir()} - {NEW, OLD}:
                continue
            # If it was killed between two moves, its output is complete, with the user's files.
            outputs = [*stage.glob(f"{NEW}/*")] if (stage / OLD).exists() else []
            if any(os.path.lexists(parent / output.name) for output in outputs):
                continue
            for output in outputs:
                output.rename(parent / output.name)
            shutil.rmtree(stage)
