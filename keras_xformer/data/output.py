"""The one place that writes outputs, and its rule.

An output is replaced whole or not at all, and keeps its mode. It is never one of the inputs, and
it takes no other file with it. A pipe, a device or an open file is written straight through.
"""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from keras_xformer.data.descriptors import check_stream, is_stream, write_through
from keras_xformer.data.stages import NEW, OLD, new_stage

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROBE_BYTES = 4096


def check_output(path: str | os.PathLike[str], *, saved_model: bool = False) -> None:
    """Fail now if `staged` could not write `path` later."""
    with staged(path, saved_model=saved_model) as temporary:
        temporary.write_bytes(bytes(_PROBE_BYTES))  # A full disk may still take an empty folder.
        temporary.unlink()


def check_folder(path: Path) -> None:
    """Fail now if files could not be written in this folder later. It is not made yet."""
    nearest = next(x for x in (path, *path.resolve().parents) if x.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise OSError(f"Cannot write {path}: {nearest} is not a folder that you may write in.")


def check_apart(outputs: Iterable[Path | int], inputs: Iterable[Path | int]) -> None:
    """Refuse to write a file that is also read, under any name. A number is an open file's."""
    if not (written := {identity: x for x in outputs if (identity := _identity(x))}):
        return
    for given in inputs:
        if (identity := _identity(given)) in written:
            source = "the standard input" if isinstance(given, int) else f"the input {given}"
            output = written[identity]
            name = "The standard output" if isinstance(output, int) else f"The output {output}"
            raise ValueError(f"{name} is {source} itself. Choose another output.")


def _identity(file: Path | int) -> tuple[int, int] | None:
    """Only a stored file has one. A terminal may well be both read and written."""
    try:
        status = os.fstat(file) if isinstance(file, int) else file.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


@contextlib.contextmanager
def staged(
    path: str | os.PathLike[str],
    *,
    saved_model: bool = False,
    earlier: Collection[Path] = (),
    follow_link: bool = True,
) -> Iterator[Path]:
    """Yield a path to write to. On success it, and any file written beside it, moves into place.

    Args:
        path: The final place.
        saved_model: Whether the output is a SavedModel folder and not a file. No other kind of
            folder is ever replaced, unless it is empty.
        earlier: The files, beside `path` or inside it, that belong to the output that is there.
            They are replaced or removed. All others stay, or the output is refused.
        follow_link: If False, a symbolic link is replaced, and not the file that it leads to.
    """
    given = Path(path)
    try:
        if is_stream(given) and not saved_model:
            yield from _streamed(given)
        else:
            target = Path(os.path.realpath(given)) if follow_link else _real_place(given)
            _check_replaceable(given, target, saved_model)
            yield from _stored(given, target, {*map(_real_place, earlier)})
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(f"Cannot write {path}: {os.strerror(error.errno)}.") from error


def is_saved_model(path: Path) -> bool:
    """Whether `path` is a SavedModel folder."""
    return (path / "saved_model.pb").is_file()


def _real_place(path: Path) -> Path:
    """With the links among its folders followed, but not its own."""
    return Path(os.path.realpath(path.parent), path.name)


def _streamed(path: Path) -> Iterator[Path]:
    """Writers seek, and an export is verified first, so a stream too gets a finished file."""
    check_stream(path)
    with tempfile.TemporaryDirectory() as folder:
        yield (temporary := Path(folder, path.name))
        if set(Path(folder).iterdir()) - {temporary}:
            raise OSError(f"This output is several files, which {path} cannot take. Give a name.")
        if temporary.exists():
            write_through(temporary, path)


def _stored(path: Path, target: Path, earlier: set[Path]) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        try:
            stage = stack.enter_context(new_stage(target.parent))
        except OSError as error:
            raise OSError(f"Cannot write {path}: {error.strerror}.") from error
        # Writers go by the suffix, which the file at the end of a link may lack.
        yield (temporary := stage / NEW / (target if target.suffix == path.suffix else path).name)
        if temporary.is_dir():
            _replace_folder(temporary, target, earlier, aside=stage / OLD)
        elif temporary.exists():
            _replace_files(temporary, target, earlier)


def _check_replaceable(path: Path, target: Path, saved_model: bool) -> None:
    if not path.exists():
        return
    if not saved_model:
        if not target.is_file():
            raise FileExistsError(f"{path} exists and is not a file. Choose another output path.")
    elif not target.is_dir() or (any(target.iterdir()) and not is_saved_model(target)):
        raise FileExistsError(f"{path} exists and is not a SavedModel. Choose another output path.")
    if not (target.is_symlink() or os.access(target, os.W_OK)):
        raise PermissionError(f"{path} is write-protected. Choose another output path.")


def _replace_files(temporary: Path, target: Path, earlier: set[Path]) -> None:
    # Companions go first, so that the main file never appears without them.
    places = {x: target.with_name(x.name) for x in temporary.parent.iterdir() if x != temporary}
    for place in places.values():
        if os.path.lexists(place) and place not in earlier:
            raise _in_the_way(place)
    places[temporary] = target
    for written, place in places.items():
        _finish(written, like=place if place.exists() else target)
    for written, place in places.items():
        written.replace(place)
    for path in earlier - {*places.values()}:
        path.unlink(missing_ok=True)


def _replace_folder(temporary: Path, target: Path, earlier: set[Path], aside: Path) -> None:
    written = [*temporary.rglob("*"), temporary]
    if target.exists():
        _carry_over(target, temporary, earlier)
    for path in written:
        _finish(path, like=target / path.relative_to(temporary))
    if not target.exists():
        temporary.rename(target)
        return
    try:
        target.rename(aside)  # A folder cannot be renamed over another.
        temporary.rename(target)
    finally:
        if aside.exists() and temporary.exists():
            aside.rename(target)


def _carry_over(folder: Path, temporary: Path, earlier: set[Path]) -> None:
    """Give the new folder the user's files, as second names, so that they are never unnamed."""
    for path in set(folder.iterdir()) - earlier:
        kept = temporary / path.name
        if path.is_dir() and not path.is_symlink():
            kept.mkdir(exist_ok=True)
            _carry_over(path, kept, earlier)
            _finish(kept, like=path)
        elif os.path.lexists(kept):
            raise _in_the_way(path)
        else:
            try:
                os.link(path, kept, follow_symlinks=False)
            except OSError as error:
                raise OSError(
                    f"{path} could not be kept ({error.strerror}), so nothing was replaced. Move "
                    "it, or choose another output path."
                ) from error


def _in_the_way(path: Path) -> FileExistsError:
    return FileExistsError(
        f"{path} would be replaced, but is no part of an earlier output. Move it, or choose "
        "another output path."
    )


def _finish(written: Path, like: Path) -> None:
    """Bring it to the disk, with the owner, mode and access list of `like`, if that exists."""
    if written.is_file():
        with written.open("rb+") as file:
            os.fsync(file.fileno())
    if not like.exists():
        return
    if hasattr(os, "chown"):
        for owner in ((-1, like.stat().st_gid), (like.stat().st_uid, -1)):
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.chown(written, *owner)
    with contextlib.suppress(PermissionError):  # Some disks have no modes.
        shutil.copystat(like, written)
        os.utime(written)
