"""A reply turns one HTTP request's events into a response, whole or streamed. Each API has its own kind."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal

from executor import Event, Result, Stream, ToolCall
from executor.serve.bodies import Json
from executor.serve.errors import ApiError, as_api_error

EVENT_STREAM = "text/event-stream"
QUIET_SECONDS = 10  # Clients give up on a silent stream, and a long prompt or tool call gives no text.

BlockKind = Literal["reasoning", "text"]


class Reply(ABC):
    def __init__(self) -> None:
        self.results: dict[int, Result] = {}
        self.on_result: Callable[[Result], None] = lambda result: None
        self.error: ApiError | None = None  # It ended the stream.

    @abstractmethod
    async def whole(self, stream: Stream) -> list[bytes]:
        """Return the reply's JSON in pieces."""

    @abstractmethod
    def _opening(self) -> Iterator[bytes]: ...

    @abstractmethod
    def _chunks(self, index: int, event: Event) -> Iterator[bytes]: ...

    @abstractmethod
    def _closing(self) -> Iterator[bytes]: ...

    @abstractmethod
    def _keep_alive(self) -> bytes: ...

    @abstractmethod
    def _failure(self, error: ApiError) -> bytes: ...

    async def streamed(self, stream: Stream) -> AsyncIterator[bytes]:
        try:
            async with stream:
                async for chunks in self._steps(stream):
                    for chunk in chunks:
                        yield chunk
                        await asyncio.sleep(0)  # A reader that has fallen behind must not catch up at once.
        except Exception as error:  # The status line has gone already.
            yield self.fail(as_api_error(error))

    def fail(self, error: ApiError) -> bytes:
        """Return the end of a stream that cannot go on."""
        self.error = error
        return self._failure(error)

    async def _steps(self, stream: Stream) -> AsyncIterator[Iterator[bytes]]:
        yield self._opening()
        while True:
            try:
                async with asyncio.timeout(QUIET_SECONDS):
                    item = await anext(stream, None)
            except TimeoutError:
                yield iter([self._keep_alive()])
                continue
            if item is None:
                break
            self._note(*item)
            yield self._chunks(*item)
        yield self._closing()

    def _note(self, index: int, event: Event) -> None:
        if (result := event.result) is not None:
            self.results[index] = result
            self.on_result(result)
            if result.finish_reason in ("abort", "error"):
                raise ApiError(500, result.error or "the request was aborted")


class BlockReply(Reply):
    """Responses and Messages both give a list of blocks, each of which a stream begins, extends and ends.

    Calls come last, so that the blocks are the same however speculation grouped the tokens.
    """

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[Json] = []  # These have ended.
        self._kind: BlockKind | None = None
        self._texts: list[str] = []

    @abstractmethod
    def _begin(self, kind: BlockKind) -> Iterator[bytes]: ...

    @abstractmethod
    def _extend(self, kind: BlockKind, text: str) -> Iterator[bytes]: ...

    @abstractmethod
    def _end(self, kind: BlockKind, text: str) -> Iterator[bytes]: ...

    @abstractmethod
    def _call(self, call: ToolCall) -> Iterator[bytes]: ...

    @abstractmethod
    def _finished(self) -> Json: ...

    async def whole(self, stream: Stream) -> list[bytes]:
        async for _ in self.streamed(stream):
            pass
        if self.error:
            raise self.error
        return [json.dumps(self._finished()).encode()]

    def _chunks(self, index: int, event: Event) -> Iterator[bytes]:
        parts: dict[BlockKind, str] = {"reasoning": event.reasoning, "text": event.text}
        for kind, text in parts.items():
            if text:
                yield from self._turn_to(kind)
                self._texts.append(text)
                yield from self._extend(kind, text)
        if event.result:
            if not (self._kind or event.result.tool_calls):
                yield from self._turn_to("text")  # Programs read the first block without looking.
            yield from self._turn_to(None)
            for call in event.result.tool_calls:
                yield from self._call(call)

    def _turn_to(self, kind: BlockKind | None) -> Iterator[bytes]:
        if kind != self._kind:
            if self._kind:
                yield from self._end(self._kind, "".join(self._texts))
            self._kind, self._texts = kind, []
            if kind:
                yield from self._begin(kind)


def named_event(data: Json) -> bytes:
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n".encode()


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
