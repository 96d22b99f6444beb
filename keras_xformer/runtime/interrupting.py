"""Letting Ctrl-C, or the stop of a `Work`, end a long call into a native library.

Python handles a signal only on its main thread, and only once such a call has returned. So either
the call or the cancelling must happen on another thread.
"""

import concurrent.futures
import contextlib
import os
import selectors
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from keras_xformer._turns import stoppable

Result = TypeVar("Result")

# A call that has been set up: what runs it, and what cancels it from another thread.
Attempt = tuple[Callable[[], Result], Callable[[], None]]


def interruptible(prepare: Callable[[], Attempt[Result]]) -> Result:
    """Run a call on this thread, since handing it over would slow every short one.

    Python writes a signal's number to a socket at once, where a thread waits to cancel the call.
    If the program's own handler lets Ctrl-C pass, the call starts again.
    """
    global _watcher
    if threading.current_thread() is not threading.main_thread():
        return _until_stopped(*prepare())
    _watcher = _watcher or _Watcher()
    return _watcher.run(prepare)


def handed_over(call: Callable[[], Result], cancel: Callable[[], None]) -> Result:
    """Run a call on another thread, and wait for it.

    That is for TensorFlow. It cannot be cancelled while it optimizes a graph for its first call,
    and it swallows a KeyboardInterrupt that comes while it reports the cancellation.
    """
    global _worker, _abandoned
    if threading.current_thread() is not threading.main_thread():
        return _until_stopped(call, cancel)
    _worker = _worker or concurrent.futures.ThreadPoolExecutor(1, "keras_xformer")
    try:
        job = _worker.submit(call)
    except RuntimeError:  # Python is shutting down, and starts no more work.
        return call()
    try:
        return job.result()
    finally:
        if not job.done():
            cancel()
            _abandoned = job


def cancellable(function: Any) -> tuple[Callable[..., Any], Callable[[], None]]:
    """A concrete function of TensorFlow's, for one call, and what cancels that call."""
    from tensorflow.python.eager import cancellation  # It is not public.

    manager = cancellation.CancellationManager()
    return manager.get_cancelable_function(function), manager.start_cancel


def _until_stopped(call: Callable[[], Result], cancel: Callable[[], None]) -> Result:
    with stoppable(cancel):
        return call()


def is_winding_down() -> bool:
    """Whether an interrupted call still runs, for which Python would wait before it exits."""
    return _abandoned is not None and not _abandoned.done()


def exit_at_once(status: int) -> NoReturn:
    """Python's own exit would wait for a call that is under way, or crash in it."""
    os._exit(status)


class _Watcher:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._lock = threading.Lock()
        self._cancel: Callable[[], None] | None = None
        self._has_cancelled = False
        self._heard = bytearray()
        threading.Thread(target=self._watch, name="keras_xformer-ctrl-c", daemon=True).start()

    def run(self, prepare: Callable[[], Attempt[Result]]) -> Result:
        while True:
            call, self._cancel = prepare()
            self._has_cancelled = False
            try:
                displaced = signal.set_wakeup_fd(self._writer.fileno())
            except ValueError:  # An embedded interpreter, as under mod_wsgi, gets no signals.
                return call()
            try:
                return call()
            except Exception:
                if not self._has_cancelled:
                    raise
            finally:
                self._cancel = None
                signal.set_wakeup_fd(displaced)
                self._pass_on(displaced)

    def _watch(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self._reader, selectors.EVENT_READ)
        while True:
            selector.select()
            if signal.SIGINT in self._receive() and (cancel := self._cancel):
                self._has_cancelled = True
                cancel()

    def _receive(self) -> bytes:
        """The numbers of the signals that have come since it was last called."""
        with self._lock, contextlib.suppress(BlockingIOError):
            self._heard += (numbers := self._reader.recv(4096))
            return numbers
        return b""

    def _pass_on(self, displaced: int) -> None:
        """An event loop learns of signals only from its own socket."""
        if displaced in (-1, self._writer.fileno()):
            self._heard.clear()
            return
        self._receive()
        if heard := bytes(self._heard):
            self._heard.clear()
            with contextlib.suppress(OSError):
                os.write(displaced, heard)


_watcher: _Watcher | None = None
_worker: concurrent.futures.Executor | None = None
_abandoned: concurrent.futures.Future[Any] | None = None


def _forget_threads() -> None:
    """A forked process has none of them."""
    global _watcher, _worker, _abandoned
    _watcher = _worker = _abandoned = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
