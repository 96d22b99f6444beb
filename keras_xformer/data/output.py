"""Writing a file or a folder so that what was there is replaced whole or not at all."""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from keras_xformer.data.locks import InUseError, locked

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROBE_BYTES = 4096

# A stage is a folder beside the output. It holds the draft in "new" and, for a moment, the folder
# that the draft replaces as "old". Its writer holds a lock of the same name.
_STAGE = re.compile(r"(\.staging-\w{8})(\.lock)?")


def check_output(path: str | os.PathLike[str], *, saved_model: bool = False) -> None:
    """Fail now if `staged` could not write `path` later."""
    with staged(path, saved_model=saved_model) as draft:
        draft.write_bytes(bytes(_PROBE_BYTES))  # A full disk may still take an empty folder.
        draft.unlink()


def check_folder(path: Path) -> None:
    """Fail now if files could not be written in this folder later. It is not made yet."""
    nearest = next(x for x in (path, *path.resolve().parents) if x.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise OSError(f"Cannot write {path}: {nearest} is not a folder that you may write in.")


@contextlib.contextmanager
def staged(path: str | os.PathLike[str], *, saved_model: bool = False) -> Iterator[Path]:
    """Yield a path to write to. On success it, and any file written beside it, moves into place.

    Args:
        path: The final place.
        saved_model: Whether the output is a SavedModel folder and not a file. No other kind of
            folder is ever replaced, unless it is empty.
    """
    target = Path(path).resolve()
    _check_replaceable(path, target, saved_model)
    with contextlib.ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            _clear_stale_stages(target.parent)
            folder = stack.enter_context(_new_stage(target.parent))
        except OSError as error:
            raise OSError(f"Cannot write {path}: {error.strerror}.") from error
        draft = Path(folder, "new", target.name)
        try:
            draft.parent.mkdir()
            yield draft
            # Companions go first, so that the main file never appears without them.
            for written in sorted(draft.parent.iterdir(), key=draft.__eq__):
                _replace(written, target.with_name(written.name), aside=Path(folder, "old"))
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise OSError(f"Cannot write {path}: {os.strerror(error.errno)}.") from error


@contextlib.contextmanager
def _new_stage(parent: Path) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        while True:
            stage = parent / f".staging-{secrets.token_hex(4)}"
            with contextlib.suppress(InUseError):  # Another writer is seeing whether it is stale.
                stack.enter_context(_locked(stage))
                break
        stage.mkdir(mode=0o700)
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        yield stage


def _locked(stage: Path) -> contextlib.AbstractContextManager[bool]:
    return locked(stage.with_name(f"{stage.name}.lock"))


def _clear_stale_stages(parent: Path) -> None:
    """Remove what killed writers have left. What cannot be removed, such as another's, stays."""
    matches = (_STAGE.fullmatch(path.name) for path in parent.glob(".staging-*"))
    for stage in {parent / match[1] for match in matches if match}:
        with contextlib.suppress(OSError), _locked(stage) as is_stale:
            if not is_stale or {x.name for x in stage.iterdir()} - {"new", "old"}:
                continue
            if (stage / "old").exists():  # Killed between two moves, with its draft complete.
                for draft in stage.glob("new/*"):
                    if not (parent / draft.name).exists():
                        draft.rename(parent / draft.name)
            shutil.rmtree(stage)


def _check_replaceable(path: object, target: Path, saved_model: bool) -> None:
    if not target.exists():
        return
    if not saved_model:
        if not target.is_file():
            raise FileExistsError(f"{path} exists and is not a file. Choose another output path.")
    elif not target.is_dir() or (any(target.iterdir()) and not is_saved_model(target)):
        raise FileExistsError(f"{path} exists and is not a SavedModel. Choose another output path.")


def is_saved_model(path: Path) -> bool:
    """Whether `path` is a SavedModel folder."""
    return (path / "saved_model.pb").is_file()


def _replace(written: Path, target: Path, aside: Path) -> None:
    if written.is_file():
        with written.open("rb+") as file:
            os.fsync(file.fileno())
    if not target.is_dir():
        written.replace(target)
        return
    target.rename(aside)  # A folder cannot be renamed over another.
    try:
        written.rename(target)
    except BaseException:
        aside.rename(target)
        raise
    shutil.rmtree(aside, ignore_errors=True)
