"""SIGTERM and Ctrl-C, held back while there is something to save."""

import signal
import threading
from collections.abc import Collection
from multiprocessing.process import BaseProcess
from typing import Any


class Interrupted(KeyboardInterrupt):
    """Not an Exception, so that Hydra does not go on to the next arm of a sweep."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Signals:
    """From `hold` to the end of the block, a signal is only noted, and leaving the block raises it.

    A second Ctrl-C is not held. A second SIGTERM is, since launchers repeat what the whole process group was sent.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        return self

    def hold(self, pass_to: Collection[BaseProcess] = ()) -> None:
        """Processes that are in `pass_to` when a signal comes are sent SIGTERM."""

        def note(number: int, _: object) -> None:
            if number == signal.SIGINT and number in self.received:
                raise Interrupted(number)
            self.received.append(number)
            for process in pass_to:
                process.terminate()

        if not self._handlers and threading.current_thread() is threading.main_thread():  # no other may set one
            self._handlers = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}

    def __exit__(self, kind: type | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received and kind is None:
            raise self.interruption()

    def interruption(self) -> Interrupted:
        """Also for a rank that stops because another got the signal."""
        return Interrupted(self.received[0] if self.received else signal.SIGTERM)
