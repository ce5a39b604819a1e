"""Under asyncio, one thread steps the engine, and any number of tasks submit and read."""

import asyncio
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Self

from executor.engine.engine import Engine
from executor.engine.engine_thread import EngineThread, Inbox
from executor.engine.intake import Prompt, Request, each_choice
from executor.models.lora import Lora
from executor.models.tensor_weights import Tensors
from phases import Event, InvalidInputError, RankError, Result, SamplingParams
from phases.host.validation import whole_number

_DEFAULT_PARAMS = SamplingParams()


class Stream:
    """A stream yields the events of requests that were submitted together, as (request's index, event).

    Events wait here until they are read, so a slow reader holds nobody up. Use it in `async with`, or call
    `abort`, so that leaving early frees the requests' pages.
    """

    def __init__(self, engine: "AsyncEngine", inbox: Inbox, size: int) -> None:
        # The engine goes on for as long as someone holds one of its streams.
        self._engine, self._inbox, self._unfinished = engine, inbox, size

    def abort(self) -> None:
        """Requests that have not ended get a last event, with the reason "abort"."""
        self._engine._stepper.abort(self._inbox)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Event]:
        if not self._unfinished:
            raise StopAsyncIteration
        if isinstance(item := await self._inbox.events.get(), Exception):
            self._unfinished = 0
            raise item
        self._unfinished -= item[1].result is not None
        return item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._unfinished:
            self.abort()


class AsyncEngine:
    """An async engine takes over an idle `Engine`, and closes it. Observers run on the engine's thread.

    If it is dropped with all its streams instead, it aborts their requests and lets go of the engine.
    """

    def __init__(self, engine: Engine, *, max_requests: int = 256) -> None:
        if engine.busy:
            raise InvalidInputError("AsyncEngine takes an idle engine")
        self.engine = engine
        engine.intake.index_vocabulary()
        self._stepper = EngineThread(engine, whole_number("max_requests", max_requests, 1))
        self._thread = self._stepper.start(owner=self)

    @property
    def unfinished(self) -> int:
        """Count the requests that are running or waiting."""
        return self._stepper.unfinished

    @property
    def is_healthy(self) -> bool:
        return self._stepper.stopped is None

    @property
    def lost_rank(self) -> RankError | None:
        """Return the error that stopped the engine, if that was the loss of a rank."""
        return self._stepper.stopped if isinstance(self._stepper.stopped, RankError) else None

    async def submit(self, requests: Sequence[Request]) -> Stream:
        """Queue all of them or none, `n` for each. A refusal does not wait for the step that is running."""
        self._stepper.check_room(sum(getattr(params, "n", 1) for _, params in requests))
        return await self._submit(each_choice(requests))

    async def _submit(self, requests: Sequence[Request]) -> Stream:
        self._stepper.check_room(len(requests))
        prepared = await asyncio.to_thread(self.engine.intake.prepare, requests, self.engine.loop)
        return Stream(self, self._stepper.admit(prepared), len(prepared))

    async def stream(self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS) -> AsyncIterator[Event]:
        """Cancelling the task, or dropping or closing the iterator, aborts the request."""
        async with await self._submit([(prompt, params)]) as events:
            async for _, event in events:
                yield event

    async def generate(self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS) -> Result:
        async with await self._submit([(prompt, params)]) as events:
            (result,) = [event.result async for _, event in events if event.result]
        return result

    async def update_weights(
        self, tensors: Tensors = (), *, lora: Lora | None = None, drafter: bool = False
    ) -> None:
        """Earlier requests first end on the old weights, and later ones wait for the new.

        Leave the tensors as they are until this returns. Cancelling stops only an update that has not begun.
        """
        if self.engine.ranks > 1:
            raise InvalidInputError(
                "with several ranks, only Engine can update weights: these never pause together"
            )
        update = functools.partial(Engine.update_weights, tensors=tensors, lora=lora, drafter=drafter)
        await asyncio.wrap_future(self._stepper.when_idle(update))

    async def close(self) -> None:
        """Abort what is unfinished, and give back the thread and the engine's memory."""
        self._stepper.stop(InvalidInputError("the engine is closed"))
        await asyncio.to_thread(self._thread.join)
        await asyncio.to_thread(self.engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
