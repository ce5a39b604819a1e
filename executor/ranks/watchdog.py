"""A watchdog ends a GPU wait that a lost rank would make endless, as NCCL cannot time out in a graph."""

import contextlib
import threading
import time
from collections.abc import Iterator

from executor.ranks.group import Group

CHECKS_PER_TIMEOUT = 10


class Watchdog:
    def __init__(self, group: Group, seconds: float) -> None:
        self._group, self._seconds = group, seconds
        self._began: float | None = None
        self._has_fired = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="specphase-watchdog", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Aborting the group ends its kernels, and what they leave must not pass for a result or a bug."""
        self._began = time.monotonic()
        try:
            yield
        finally:
            self._began = None
            if self._has_fired:
                self._group.check()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closed.wait(self._seconds / CHECKS_PER_TIMEOUT):
            if (began := self._began) is not None and time.monotonic() - began > self._seconds:
                reason = f"a step on rank {self._group.rank} took over {self._seconds:g} s"
                self._has_fired = True
                self._group.close(f"{reason}: another rank has died or stalled")
