"""An engine for asyncio. One thread steps it; any number of tasks submit and read."""

import asyncio
import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Self

from executor.engine.engine import Engine
from executor.models.tokenization import Prompt
from phases import Event, InvalidInputError, RankError, Result, SamplingParams
from phases.host.validation import whole_number

_DEFAULT_PARAMS = SamplingParams()
# How often an idle rank asks whether another has work: a first token waits for it, but asking costs CPU.
IDLE_SECONDS = 0.02


class QueueFullError(RuntimeError):
    """The engine has as many unfinished requests as it takes. Try again later."""


class Stream:
    """The events of requests that were submitted together, as (the request's index, event).

    Events wait here until they are read, so a slow reader holds nobody up. Use it in `async with`, or call
    `abort`, so that leaving early frees the requests' pages.
    """

    def __init__(self, size: int, abort: Callable[["Stream"], None]) -> None:
        self._unread, self._abort = size, abort
        self._events: asyncio.Queue[tuple[int, Event] | Exception] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def abort(self) -> None:
        """Requests that have not ended get a last event, with the reason "abort"."""
        self._abort(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Event]:
        if not self._unread:
            raise StopAsyncIteration
        if isinstance(item := await self._events.get(), Exception):
            self._unread = 0
            raise item
        self._unread -= item[1].result is not None
        return item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._unread:
            self.abort()

    def deliver(self, item: tuple[int, Event] | Exception) -> None:
        """Called from the engine's thread."""
        with contextlib.suppress(RuntimeError):  # The reader's event loop has closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, item)


class AsyncEngine:
    """Takes over an idle `Engine`, and closes it. Observers run on the engine's thread."""

    def __init__(self, engine: Engine, *, max_requests: int = 256) -> None:
        if engine.busy:
            raise InvalidInputError("AsyncEngine takes an idle engine")
        self.engine = engine
        engine.constraints.prepare()
        self._max_requests = whole_number("max_requests", max_requests, 1)
        self._lock = threading.Lock()  # For the next three.
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._unfinished = 0
        self._stopped: Exception | None = None
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._readers: dict[int, tuple[Stream, int]] = {}  # By request. Only the engine's thread uses it.
        self._thread = threading.Thread(target=self._run, name="specphase", daemon=True)
        self._thread.start()

    @property
    def unfinished(self) -> int:
        """Requests that are running or waiting."""
        return self._unfinished

    @property
    def is_healthy(self) -> bool:
        return self._stopped is None

    @property
    def lost_rank(self) -> RankError | None:
        """The error that stopped it, if that was the loss of a rank."""
        return self._stopped if isinstance(self._stopped, RankError) else None

    async def submit(self, requests: Sequence[tuple[Prompt, SamplingParams]]) -> Stream:
        """Queue all of them or none. A refusal does not wait for the step that is running."""
        self._check_room(len(requests))
        checked = await asyncio.to_thread(lambda: [(self.engine.check(*pair), pair[1]) for pair in requests])
        stream = Stream(len(checked), lambda own: self._commands.put(functools.partial(self._abort, own)))
        with self._lock:
            self._check_room(len(checked))
            self._unfinished += len(checked)
            self._streams.add(stream)
            self._commands.put(functools.partial(self._admit, checked, stream))
        return stream

    async def stream(self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS) -> AsyncIterator[Event]:
        """Cancelling the task, or dropping or closing the iterator, aborts the request."""
        async with await self.submit([(prompt, params)]) as events:
            async for _, event in events:
                yield event

    async def generate(self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS) -> Result:
        async with await self.submit([(prompt, params)]) as events:
            (result,) = [event.result async for _, event in events if event.result]
        return result

    async def close(self) -> None:
        """Abort what is unfinished, and give back the thread and the engine's memory."""
        self._stop(InvalidInputError("the engine is closed"))
        await asyncio.to_thread(self._thread.join)
        await asyncio.to_thread(self.engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _check_room(self, count: int) -> None:
        if self._stopped is not None:
            raise self._stopped.with_traceback(None)
        whole_number("the number of requests submitted together", count, 0, self._max_requests)
        if self._unfinished + count > self._max_requests:
            raise QueueFullError(
                f"{self._unfinished} requests are unfinished; the limit is {self._max_requests}"
            )

    def _stop(self, reason: Exception) -> None:
        with self._lock:
            self._stopped = self._stopped or reason
            self._commands.put(None)

    def _admit(self, requests: Sequence[tuple[list[int], SamplingParams]], stream: Stream) -> None:
        for index, request in enumerate(self.engine.loop.submit_all(requests)):
            self._readers[request] = stream, index

    def _abort(self, stream: Stream | None) -> None:
        for request, (reader, _) in self._readers.items():
            if stream in (reader, None):
                self.engine.abort(request)

    def _run(self) -> None:
        try:
            while self._obey():
                self._step()
            self._abort(None)
            while self.engine.busy:
                self._step()
        except Exception as error:  # A broken rule, or an observer: no reader may be left waiting.
            self._stop(error)
            for stream in self._streams:
                stream.deliver(error)

    def _obey(self) -> bool:
        """Carry out commands until there is a step to take. False once told to stop."""
        while not (self.engine.busy and self._commands.empty()):
            try:
                command = self._commands.get(timeout=IDLE_SECONDS if self.engine.ranks > 1 else None)
            except queue.Empty:
                break
            if command is None:
                return False
            command()
        return True

    def _step(self) -> None:
        for event in self.engine.step():
            stream, index = self._readers[event.request_id]
            if event.result is not None:
                del self._readers[event.request_id]
                with self._lock:
                    self._unfinished -= 1
            stream.deliver((index, event))
