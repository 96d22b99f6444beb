"""Holding back Ctrl-C and SIGTERM until a step has ended and can be saved."""

import signal
import threading
from typing import Any


class Interrupts:
    """A second signal is not held back."""

    def __init__(self) -> None:
        self.is_holding = False
        self.pending = 0  # The number of a signal that is waiting.
        self._handlers: dict[int, Any] = {}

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

    def deliver(self, number: int) -> None:
        """Let this signal, unless it is 0, do what it would have done."""
        if number:
            self.pending = 0
            self.release()
            signal.raise_signal(number)
            self.hold()  # The program's own handler chose to go on.

    def _note(self, number: int, frame: object) -> None:
        if self.pending:
            self.deliver(number)
        else:
            self.pending = number
