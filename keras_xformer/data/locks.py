"""One writer for each output, under locks that the system releases however a process ends."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path


class InUseError(OSError):
    """Another process, or another thread, holds the lock."""


@contextlib.contextmanager
def locked(path: Path, refusal: str = "") -> Iterator[bool]:
    """Hold the lock file `path`, and delete it afterwards. It never waits.

    It yields False on a disk that has no locks, where nothing shows whether another writer lives.
    """
    import filelock

    lock = filelock.FileLock(path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InUseError(refusal) from None
    except OSError as error:
        if error.errno != errno.ENOLCK:  # A network disk that has no locks must still be usable.
            raise
    try:
        yield lock.is_locked
    finally:
        with contextlib.suppress(OSError):  # Windows deletes no open file.
            path.unlink()
        lock.release()


def owning_file(path: Path) -> contextlib.AbstractContextManager[bool]:
    """For as long as a run is to write this file."""
    target = path.resolve()
    refusal = f"Another run is writing {path}. Wait for it, or choose another `output`."
    return locked(target.with_name(f".{target.name}.lock"), refusal)


@contextlib.contextmanager
def owning_folder(folder: Path) -> Iterator[None]:
    """For as long as a run uses this folder. A new one that stays empty is removed again."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot write {folder}: {error.strerror}.") from error
    refusal = f"Another run is using {folder}. Wait for it, or choose another folder."
    try:
        with locked(folder / ".lock", refusal):
            yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
