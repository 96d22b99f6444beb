"""One progress bar, on standard error, for a call that turns out to be long.

`showing`, or the decorator `shows_progress`, marks a call. Loops inside it pass their items through
`counted`. Both only note numbers. A thread draws them with tqdm, once the call has lasted a while,
so the clock also runs during one long step. Only the main thread's outermost call has a bar.
"""

import contextlib
import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, TextIO, TypeVar, cast

from keras_xformer._terminal import printable

Item = TypeVar("Item")
Function = TypeVar("Function", bound=Callable[..., Any])

_DELAY_SECONDS, _SECONDS_BETWEEN_DRAWS = 2.0, 0.2
_MAX_COLUMNS = 100
_SPARE_COLUMNS = 3  # The terminal's echo of Ctrl-C must not wrap the line.

_WITH_TOTAL = (
    "{desc} {percentage:3.0f}%|{bar}| {n:,}/{total:,}{unit} [{elapsed}<{remaining}{postfix}]"
)
_WITHOUT_TOTAL = "{desc} {n:,}{unit} [{elapsed}{postfix}]"
_CLOCK_ONLY = "{desc} [{elapsed}{postfix}]"

_log = logging.getLogger(__name__)


class Count:
    """How far a loop has come.

    Attributes:
        done: The units that it has finished.
        skipped: Those of them that an earlier run did, which say nothing of the speed.
        note: A few words to show beside them.
    """

    def __init__(self, total: int | None = None, unit: str = "") -> None:
        self.total, self.unit, self.began = total, unit, time.monotonic()
        self.done, self.skipped, self.note = 0, 0, ""
        self.under_way = 0  # The units of its present item.
        self.inner: Count | None = None  # The latest loop within that item.

    def position(self) -> float:
        """`done`, and the share of the present item that the inner loop has finished."""
        inner = self.inner
        share = inner.position() / inner.total if inner and inner.total else 0
        return self.done + self.under_way * share


class _Bar:
    """The outermost call. It has no `stream` if it is not to be shown."""

    def __init__(self, description: str, own: Count, stream: TextIO | None) -> None:
        self.description, self.own, self.stream = description, own, stream
        self.loops: list[Count] = []  # Those that have not ended, the oldest first.
        self.innermost: Count | None = None
        self.remark: Callable[[], str] = str
        self.pauses = 0
        self._meter: Any = None
        self._shown: Count | None = None  # The last loop that was drawn.
        self._passes = 0

    def follow(
        self, items: Iterable[Item], count: Count, size: Callable[[Item], int] | None
    ) -> Iterator[Item]:
        if outer := self.innermost:
            outer.inner = count
        self.loops.append(count)
        try:
            for item in items:
                count.under_way, self.innermost = size(item) if size else 1, count
                yield item
                self.innermost = outer
                count.inner, count.done = None, count.done + count.under_way
                count.under_way = 0
        finally:
            self.loops.remove(count)
            if self.innermost is count:  # It was left early.
                self.innermost = outer

    def draw(self, stream: TextIO) -> None:
        columns, rows = _size(stream)
        columns = min(max(columns - _SPARE_COLUMNS, 1), _MAX_COLUMNS)
        if self._meter is None:
            self._meter = _meter_class()(
                file=stream,
                leave=False,
                nrows=rows,
                bar_format="{desc}",
                position=None if stream.isatty() else 0,  # Below any bar of the caller's.
            )
        if not self._meter.disable:  # As with TQDM_DISABLE=1.
            self._meter.ncols = columns
            self._meter.set_description_str(self._line(columns, self._meter.ascii))

    def _line(self, columns: int, is_ascii: bool) -> str:
        own, now = self.own, time.monotonic()
        count = own if own.note else next(iter(self.loops), own)
        if count not in (own, self._shown):  # The bar starts again, as when a file is reread.
            self._shown, self._passes = count, self._passes + 1
        again = f" (pass {self._passes})" if self._passes > 1 and count is not own else ""
        position, total = count.position(), count.total or own.total
        done = min(int(position), total or sys.maxsize)
        line: str = self._meter.format_meter(
            done,
            total,
            now - own.began,
            ncols=columns,
            prefix=printable(self.description) + again,
            ascii=is_ascii,
            unit=count.unit and f" {count.unit}",
            rate=(position - count.skipped) / max(now - count.began, 1e-6),
            bar_format=_WITH_TOTAL if total else _WITHOUT_TOTAL if done else _CLOCK_ONLY,
            postfix=printable(own.note or self.remark()),
        )
        return line

    def erase(self) -> None:
        meter, self._meter = self._meter, None
        if meter is None or meter.disable or self.stream is None:
            return
        with contextlib.suppress(OSError, ValueError):  # The terminal may be gone.
            meter.close()
            if not meter.pos and self.stream.isatty():
                self.stream.write("\x1b[K")  # Also any echo of Ctrl-C.
            self.stream.flush()


_bar: _Bar | None = None
_drawer: threading.Thread | None = None
_lock = threading.RLock()  # For those two, and for writing.
_is_forked = False


@contextlib.contextmanager
def showing(description: str, total: int | None = None, *, hidden: bool = False) -> Iterator[Count]:
    """Around a call that may be long. In a generator the bar could outlive its caller's error.

    Args:
        description: What the bar says, such as "Translating".
        total: For the `Count` that is yielded, or for a loop that does not know its own.
        hidden: Whether to have no bar, not even for the calls inside.

    Yields:
        A count for the caller to keep, if it likes. With a `note`, it is shown in place of loops.
    """
    global _bar
    own = Count(total)
    if _bar or threading.current_thread() is not threading.main_thread():
        yield own
        return
    bar = _Bar(description, own, None if hidden else _screen())
    try:
        _bar = bar
        if bar.stream:
            _start_drawing()
        yield own
    finally:
        _bar = None
        with _lock:
            bar.erase()


def without_bar() -> contextlib.AbstractContextManager[Count]:
    """Around work that has a display of its own, like Keras's `fit`, or must have none."""
    return showing("", hidden=True)


def shows_progress(description: str) -> Callable[[Function], Function]:
    """`showing`, as a decorator. A caller who gives a `progress` callback has its own display."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def shown(*args: Any, **kwargs: Any) -> Any:
            with showing(description, hidden=kwargs.get("progress") is not None):
                return function(*args, **kwargs)

        return cast(Function, shown)

    return decorate


def counted(
    items: Iterable[Item],
    total: int | None = None,
    unit: str = "",
    size: Callable[[Item], int] | None = None,
) -> Iterable[Item]:
    """`items`, of which the bar counts each when the next is asked for: as 1, or by its `size`."""
    bar = _own_bar()
    return bar.follow(items, Count(total, unit), size) if bar else items


def counted_bytes(items: Iterable[Item], file: BinaryIO) -> Iterable[Item]:
    """`counted`, by how far their making has read a regular file, which may be compressed."""
    read = 0

    def size(_: Item) -> int:
        nonlocal read
        earlier, read = read, file.tell()
        return read - earlier

    return counted(items, os.fstat(file.fileno()).st_size, "bytes", size)


def remark(words: Callable[[], str]) -> None:
    """Have these words beside the bar. Its thread asks for them, so a hot loop pays nothing."""
    if bar := _own_bar():
        bar.remark = words


def known_length(items: Any) -> int | None:
    """For a total. A caller's stream may have no length, and may say so with any error."""
    if _own_bar():
        with contextlib.suppress(Exception):
            return len(items)
    return None


def can_show() -> bool:
    """Whether a total is worth any work."""
    return _screen() is not None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Keep the bar off the terminal while something else is written there."""
    bar = _bar
    if bar is None or bar.stream is None:
        yield
        return
    try:
        with _lock:
            bar.pauses += 1
            bar.erase()
        yield
    finally:
        with _lock:
            bar.pauses -= 1


def _own_bar() -> _Bar | None:
    """The one that this thread's work is shown in."""
    bar = _bar
    is_shown = bar and bar.stream and threading.current_thread() is threading.main_thread()
    return bar if is_shown else None


def _screen() -> TextIO | None:
    """Standard error, if a person watches it and this process is no worker of another."""
    stream, processes = sys.stderr, sys.modules.get("multiprocessing.process")
    try:
        is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # There is none, or it is closed.
        return None
    if not (is_terminal or type(stream).__module__.startswith("ipykernel.")):
        return None
    is_worker = _is_forked or (processes and processes.parent_process())
    return stream if _log.isEnabledFor(logging.INFO) and not is_worker else None


def _start_drawing() -> None:
    """Short calls in a row share one thread, since starting it takes longer than some of them."""
    global _drawer
    with _lock, contextlib.suppress(RuntimeError):  # Python is shutting down.
        if not (_drawer and _drawer.is_alive()):
            _drawer = threading.Thread(target=_keep_drawing, name="progress", daemon=True)
            _drawer.start()


def _keep_drawing() -> None:
    global _drawer
    while True:
        time.sleep(_SECONDS_BETWEEN_DRAWS)
        with _lock:
            if not (_bar and _bar.stream):
                _drawer = None
                return
        _draw()


def _draw() -> None:
    bar = _bar
    if not (bar and bar.stream) or time.monotonic() - bar.own.began < _DELAY_SECONDS:
        return
    _meter_class()  # Outside the lock, for which a thread that holds an import may be waiting.
    with _lock, contextlib.suppress(OSError, ValueError):  # The terminal may be gone.
        if bar is _bar and not bar.pauses and not _is_in_background(bar.stream):
            bar.draw(bar.stream)


@functools.cache
def _meter_class() -> Any:
    from tqdm import std

    class Meter(std.tqdm):
        monitor_interval = 0  # No second thread.

    # The usual lock is also one between processes, and making it fixes their start method.
    Meter.set_lock(std.TqdmDefaultWriteLock.th_lock)
    return Meter


def _size(stream: TextIO) -> tuple[int, int]:
    """Columns and rows. Some terminals give 0 for both, and tqdm would then draw nothing."""
    columns = rows = 0
    with contextlib.suppress(OSError, ValueError):
        columns, rows = os.get_terminal_size(stream.fileno())
    return columns or 80, rows or 24


def _is_in_background(stream: TextIO) -> bool:
    """After `&` or `bg`, the terminal's line is the shell's."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return os.tcgetpgrp(stream.fileno()) not in (0, os.getpgrp())
    return False


def _forget_bar() -> None:
    """A forked process leaves the terminal to its parent."""
    global _bar, _lock, _is_forked
    if _bar:
        _bar.stream = None
    _bar, _lock, _is_forked = None, threading.RLock(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_bar)
