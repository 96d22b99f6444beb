"""Work on several threads, of which the longer gives way to the shorter, and any can be stopped.

The server runs each call of a model as a `Work`. Code that may take long calls `take_turn` between
its steps, and wraps a long call of a native library in `stoppable`. Outside a `Work`, neither does
anything.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

# Work gives way to other work that has run for so much less.
_LEAD_SECONDS = 0.25
# All work that has run for so long ranks alike, and runs side by side.
_LONG_SECONDS = 5.0
# No work starves. Each second that it runs allows so many of pause, and it saves up only so many.
_PAUSE_PER_SECOND, _MOST_PAUSE_SECONDS = 2.0, 5.0
POLL_SECONDS = 0.01


class Stopped(BaseException):
    """Ends a `Work`. Like Ctrl-C, it is no `Exception`, so no code takes it for a failure."""


class Work:
    """What one thread does inside `running`.

    Args:
        earlier: Work for the same request, whose seconds it goes on from.

    Attributes:
        seconds: How long it has run, without its pauses.
    """

    def __init__(self, earlier: "Work | None" = None) -> None:
        self.seconds: float = earlier.seconds if earlier else 0.0
        self._may_pause: float = earlier._may_pause if earlier else 0.0
        self._resumed: float | None = None  # When its present step began.
        self._stopped = threading.Event()
        self._cancel: Callable[[], None] | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The block ends early, with no error, if the work is stopped."""
        token, self._resumed = _current.set(self), time.monotonic()
        _running.add(self)
        try:
            with contextlib.suppress(Stopped):
                yield
        finally:
            _running.discard(self)
            _current.reset(token)
            self._end_step()

    def stop(self) -> None:
        """From any thread."""
        self._stopped.set()
        if cancel := self._cancel:
            cancel()

    def _end_step(self) -> None:
        step, self._resumed = self._step_seconds(), None
        self.seconds += step
        self._may_pause = min(self._may_pause + _PAUSE_PER_SECOND * step, _MOST_PAUSE_SECONDS)

    def _step_seconds(self) -> float:
        resumed = self._resumed
        return 0.0 if resumed is None else time.monotonic() - resumed

    def _rank(self) -> float:
        return min(self.seconds + self._step_seconds(), _LONG_SECONDS)

    def _is_ahead(self) -> bool:
        return any(other._rank() + _LEAD_SECONDS < self._rank() for other in _running.copy())

    def _take_turn(self) -> None:
        self._end_step()
        began = now = time.monotonic()
        while now - began < self._may_pause and self._is_ahead() and not self._stopped.is_set():
            self._stopped.wait(POLL_SECONDS)
            now = time.monotonic()
        self._may_pause -= now - began
        self._resumed = now
        self._check()

    def _check(self) -> None:
        if self._stopped.is_set():
            raise Stopped


_current: ContextVar[Work | None] = ContextVar("work", default=None)
_running: set[Work] = set()


def is_taking_turns() -> bool:
    """Whether this thread runs a `Work`, whose steps should be short."""
    return _current.get() is not None


def take_turn() -> None:
    """Pause while shorter work runs. Raises `Stopped` if this work is no longer wanted."""
    if work := _current.get():
        work._take_turn()


@contextlib.contextmanager
def urgent() -> Iterator[None]:
    """For a thread that plans its own turns: meanwhile, all but the shortest work gives way."""
    _running.add(work := Work())
    try:
        yield
    finally:
        _running.discard(work)


def is_short_work_running() -> bool:
    """Whether such a thread should put off its long work."""
    return any(work._rank() < _LONG_SECONDS for work in _running.copy())


@contextlib.contextmanager
def stoppable(cancel: Callable[[], None]) -> Iterator[None]:
    """Around a native call, which fails soon after another thread has called `cancel`."""
    if (work := _current.get()) is None:
        yield
        return
    work._cancel = cancel
    try:
        work._check()
        yield
    except Exception:
        work._check()
        raise
    finally:
        work._cancel = None
