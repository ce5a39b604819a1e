"""This module holds the routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import prometheus_client
import pydantic
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from executor import AsyncEngine, QueueFullError, SamplingParams, Stream
from executor.serve.access import Access
from executor.serve.bodies import MAX_CHOICES, MAX_PREDICTION_CHARS, ChatBody, Common, CompletionBody
from executor.serve.errors import ApiError, as_api_error
from executor.serve.metrics import Metrics
from executor.serve.replies import EVENT_STREAM, LAST_EVENT, Json, Reply, server_sent
from executor.serve.shutdown import AnswerAtShutdown
from phases import InvalidInputError, RankError

MAX_BODY_BYTES = 2 << 20
BODY_SECONDS = 30


def create_app(
    engine: AsyncEngine,
    model: str,
    api_key: str | None = None,
    *,
    allow_unauthenticated: bool = False,
    share_prefix_cache: bool = False,
) -> FastAPI:
    """Serves `engine` under the name `model`, and closes it at shutdown."""
    access = Access(api_key, allow_unauthenticated, share_prefix_cache)
    server = _Server(engine, model, access)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with engine:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, dependencies=[Depends(access.refuse_web_pages)])
    app.add_middleware(AnswerAtShutdown)
    guarded = APIRouter(dependencies=[Depends(access.require_key)])
    guarded.add_api_route("/v1/chat/completions", server.chat, methods=["POST"])
    guarded.add_api_route("/v1/completions", server.complete, methods=["POST"])
    guarded.add_api_route("/v1/models", server.models)
    guarded.add_api_route("/v1/models/{model:path}", server.model)
    guarded.add_api_route("/metrics", server.scrape)
    app.include_router(guarded)
    app.add_api_route("/health", server.health)
    for kind in (
        ApiError,
        HTTPException,
        pydantic.ValidationError,
        InvalidInputError,
        QueueFullError,
        RankError,
        Exception,
    ):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    return as_api_error(error).response


class _Server:
    def __init__(self, engine: AsyncEngine, model: str, access: Access) -> None:
        if engine.engine.tokenizer is None:
            raise InvalidInputError("a server needs a model with a tokenizer")
        self._engine, self._tokenizer, self._access = engine, engine.engine.tokenizer, access
        self._card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "specphase"}
        config = engine.engine.loop.scheduler.config
        self._card["max_model_len"] = min(config.max_context, config.kv_tokens)  # The name is vLLM's.
        self._metrics = Metrics(engine)
        self._watchers: set[asyncio.Task[None]] = set()

    async def health(self) -> Json:
        if not self._engine.is_healthy:
            raise ApiError(503, "the engine has stopped")
        return {"status": "ok"}

    async def scrape(self) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def models(self) -> Json:
        return {"object": "list", "data": [self._card]}

    async def model(self, model: str) -> Json:
        if model != self._card["id"]:
            message = f"the model {model!r:.80} is not served here; {self._card['id']!r} is"
            raise ApiError(404, message, "model_not_found", "model")
        return self._card

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody)

    async def _answer(self, request: Request, kind: type[Common]) -> Response:
        body = await asyncio.to_thread(kind.parse, await _read(request))
        await self.model(body.model)
        salt = self._access.cache_salt(request, body.user, body.cache_salt)
        stream = await self._engine.submit(await asyncio.to_thread(self._choices, body, salt))
        watcher = asyncio.create_task(_abort_on_disconnect(request, stream))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        reply = Reply(body, self._engine.engine.token_bytes, self._metrics.note_result)
        if body.stream:
            return StreamingResponse(_events(reply.chunks(stream)), media_type=EVENT_STREAM)
        pieces = await reply.whole(stream)
        length = {"content-length": str(sum(map(len, pieces)))}
        return StreamingResponse(pieces, headers=length, media_type="application/json")

    def _choices(self, body: Common, salt: str) -> list[tuple[list[int], SamplingParams]]:
        """Each prompt is tokenized once, however many choices it has."""
        if len(prompts := body.prompts) * body.n > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts is at most {MAX_CHOICES}", param="n")
        each = body.params(self._predicted(body.prediction.text) if body.prediction else [], salt)
        encoded = [self._engine.engine.check(prompt) for prompt in prompts]
        return [(ids, params) for ids in encoded for params in each]

    def _predicted(self, text: str) -> list[int]:
        if len(text) > MAX_PREDICTION_CHARS:
            raise ApiError(
                400, f"a prediction has at most {MAX_PREDICTION_CHARS} characters", param="prediction"
            )
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids


async def _read(request: Request) -> bytearray:
    content = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                content += piece
                if len(content) > MAX_BODY_BYTES:
                    raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES} bytes")
    except (ClientDisconnect, TimeoutError):
        raise ApiError(408, f"the body did not arrive whole within {BODY_SECONDS} seconds") from None
    return content


async def _abort_on_disconnect(request: Request, stream: Stream) -> None:
    """ASGI also reports a disconnect once the response is complete, when there is nothing left to abort."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    stream.abort()


async def _events(chunks: AsyncIterator[Json]) -> AsyncIterator[bytes]:
    try:
        async for chunk in chunks:
            yield server_sent(chunk)
            await asyncio.sleep(0)  # A reader that has fallen behind must not catch up all at once.
    except Exception as error:  # The status line has gone already.
        yield server_sent(as_api_error(error).body)
    yield LAST_EVENT
