"""Holding back Ctrl-C and SIGTERM until a step has ended and can be saved."""

import signal
import threading
from typing import Any


class Interrupts:
    """A second signal is not held back."""

    def __init__(self) -> None:
        self.is_holding = False
        self._handlers: dict[int, Any] = {}
        self._pending: int | None = None

    @property
    def is_pending(self) -> bool:
        """Whether a signal is waiting."""
        return self._pending is not None

    def hold(self) -> None:
        """From now on. Only the main thread gets signals."""
        self.is_holding = True
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._note)

    def release(self) -> None:
        """Put the program's own handlers back."""
        self.is_holding = False
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def deliver(self) -> None:
        """Let a waiting signal do what it would have done."""
        number, self._pending = self._pending, None
        if number is not None:
            self.release()
            signal.raise_signal(number)
            self.hold()  # The program's own handler chose to go on.

    def _note(self, number: int, frame: object) -> None:
        is_second, self._pending = self.is_pending, number
        if is_second:
            self.deliver()
