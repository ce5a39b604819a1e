"""Threads take turns at an engine, and Ctrl-C waits for the end of a turn."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

_WAKE_SECONDS = 2e-4  # A thread that is blocked on a lock needs about this long to take it.


class Turns:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # An observer may call back into the engine.
        self._waiting: set[int] = set()

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        thread = threading.get_ident()
        # Locks are not fair, so a thread that steps in a loop would otherwise keep the others out.
        if self._waiting:
            time.sleep(_WAKE_SECONDS)
        try:
            self._waiting.add(thread)
            with self.lock, _interrupt_deferred():
                self._waiting.discard(thread)
                yield
        finally:
            self._waiting.discard(thread)


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """A second Ctrl-C gets through at once, in case a user's hook never returns."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupted = False

    def note(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    try:
        signal.signal(signal.SIGINT, note)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is note:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted:
        raise KeyboardInterrupt
