"""A long batch shows a progress bar on standard error."""

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 2.0  # Unless a bar is asked for, a batch that ends sooner than this shows none.
_REFRESH_SECONDS = 0.2


class ProgressBar:
    """It draws only when it is told of progress, so it needs no thread and redirects no output."""

    def __init__(self, requests: int | None, shown: bool | None) -> None:
        is_watched = (requests is None or requests > 1) and sys.stderr is not None and sys.stderr.isatty()
        wait = 0.0 if shown else QUIET_SECONDS if shown is None and is_watched else float("inf")
        self._requests, self._due = requests, time.monotonic() + wait
        self._bar: Progress | None = None
        self._ended = self._tokens = 0

    def advance(self, ended: int, tokens: int) -> None:
        self._ended, self._tokens = self._ended + ended, self._tokens + tokens
        if (now := time.monotonic()) >= self._due:
            self._due = now + _REFRESH_SECONDS
            self._draw()

    def print(self, text: str) -> None:
        """Put a line on standard error, above the bar."""
        if self._bar is None:
            print(text, file=sys.stderr)
        else:
            self._bar.console.out(text, highlight=False)

    def close(self) -> None:
        if self._bar is not None:
            self._draw()
            self._bar.stop()

    def _draw(self) -> None:
        from rich import console, progress

        if self._bar is None:
            self._bar = progress.Progress(
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                "requests, {task.description} tokens",
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                console=console.Console(stderr=True),
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task("0", total=self._requests)
            self._bar.start()
        (task,) = self._bar.task_ids
        self._bar.update(task, completed=self._ended, description=str(self._tokens), refresh=True)
