"""This module holds the routes."""

import asyncio
import contextlib
import datetime
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

import prometheus_client
import pydantic
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from executor import AsyncEngine, QueueFullError, SamplingParams, Stream
from executor.serve.access import Access, checked_origins
from executor.serve.bodies import Json, Reading
from executor.serve.chat import ChatBody
from executor.serve.completions import CompletionBody
from executor.serve.errors import ApiError, as_api_error
from executor.serve.generating import Generating
from executor.serve.messages import CountBody, MessagesBody
from executor.serve.metrics import Metrics
from executor.serve.replies import EVENT_STREAM, Reply
from executor.serve.request_log import IgnoredFields, LogRequests
from executor.serve.responses import ResponsesBody
from executor.serve.shutdown import AnswerAtShutdown
from executor.serve.tokens import MAX_TOKENS, DetokenizeBody, TokenizeBody
from phases import InvalidInputError, RankError

MAX_BODY_BYTES = 2 << 20
BODY_SECONDS = 30

_GENERATING: dict[str, type[Generating]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_Body = TypeVar("_Body", bound=Generating | CountBody | TokenizeBody | DetokenizeBody)


def create_app(
    engine: AsyncEngine,
    model: str,
    api_key: str | None = None,
    *,
    allow_unauthenticated: bool = False,
    share_prefix_cache: bool = False,
    cors_origins: Sequence[str] = (),
    generation_config: bool = True,
) -> FastAPI:
    """Serves `engine` under the name `model`, and closes it at shutdown."""
    access = Access(
        api_key, allow_unauthenticated, share_prefix_cache, checked_origins(cors_origins, api_key)
    )
    server = _Server(engine, model, access, generation_config)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with engine:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, dependencies=[Depends(access.refuse_web_pages)])
    app.add_middleware(AnswerAtShutdown)
    if access.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
        )
    app.add_middleware(LogRequests)
    guarded = APIRouter(dependencies=[Depends(access.require_key)])
    for path, kind in _GENERATING.items():
        guarded.add_api_route(path, server.generating(kind), methods=["POST"])
    guarded.add_api_route("/v1/messages/count_tokens", server.count_tokens, methods=["POST"])
    guarded.add_api_route("/tokenize", server.tokenize, methods=["POST"])
    guarded.add_api_route("/detokenize", server.detokenize, methods=["POST"])
    guarded.add_api_route("/v1/models", server.models)
    guarded.add_api_route("/v1/models/{model:path}", server.model)
    guarded.add_api_route("/metrics", server.scrape)
    app.include_router(guarded)
    app.add_api_route("/health", server.health)
    for error in (
        ApiError,
        HTTPException,
        pydantic.ValidationError,
        InvalidInputError,
        QueueFullError,
        RankError,
        Exception,
    ):
        app.add_exception_handler(error, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request)


class _Server:
    def __init__(self, engine: AsyncEngine, model: str, access: Access, generation_config: bool) -> None:
        if engine.engine.tokenizer is None:
            raise InvalidInputError("a server needs a model with a tokenizer")
        self._stepping, self._engine, self._access = engine, engine.engine, access
        self._defaults = self._engine.sampling_defaults if generation_config else {}
        config = self._engine.loop.scheduler.config
        self._card = _model_card(model, min(config.max_context, config.kv_tokens))
        self._metrics, self._ignored = Metrics(engine), IgnoredFields()
        self._watchers: set[asyncio.Task[None]] = set()

    async def health(self) -> Json:
        if not self._stepping.is_healthy:
            raise ApiError(503, "the engine has stopped")
        return {"status": "ok"}

    async def scrape(self) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def models(self) -> Json:
        return {"object": "list", "data": [self._card], "has_more": False}

    async def model(self, model: str) -> Json:
        if model != self._card["id"]:
            message = f"the model {model!r:.80} is not served here; {self._card['id']!r} is"
            raise ApiError(404, message, "model_not_found", "model")
        return self._card

    async def count_tokens(self, request: Request) -> Json:
        body = await self._parse(request, CountBody)
        ids = await asyncio.to_thread(lambda: self._engine.encode(body.as_conversation(), limit=MAX_TOKENS))
        return {"input_tokens": len(ids)}

    async def tokenize(self, request: Request) -> Response:
        ids = await asyncio.to_thread((await self._parse(request, TokenizeBody)).tokens, self._engine)
        reply = {"count": len(ids), "max_model_len": self._card["max_model_len"], "tokens": ids}
        return Response(json.dumps(reply), media_type="application/json")

    async def detokenize(self, request: Request) -> Json:
        body = await self._parse(request, DetokenizeBody)
        return {"prompt": await asyncio.to_thread(body.text, self._engine)}

    def generating(self, kind: type[Generating]) -> Callable[[Request], Awaitable[Response]]:
        async def route(request: Request) -> Response:
            return await self._generate(request, await self._parse(request, kind))

        return route

    async def _parse(self, request: Request, kind: type[_Body]) -> _Body:
        content, reading = await _read(request), Reading()
        body = cast(_Body, await asyncio.to_thread(kind.parse, content, reading))
        self._ignored.note(reading.ignored)
        if body.model is not None:
            await self.model(body.model)
        return body

    async def _generate(self, request: Request, body: Generating) -> Response:
        salt = self._access.cache_salt(request, body.end_user, body.cache_salt)
        requests, reply = await asyncio.to_thread(self._prepare, body, salt)
        stream = await self._stepping.submit(requests)
        watcher = asyncio.create_task(_abort_on_disconnect(request, stream))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        reply.on_result = self._metrics.note_result
        request.state.reply = reply  # The log reads it, and a shutdown ends its stream.
        if body.stream:
            return StreamingResponse(reply.streamed(stream), media_type=EVENT_STREAM)
        pieces = await reply.whole(stream)
        length = {"content-length": str(sum(map(len, pieces)))}
        return StreamingResponse(pieces, headers=length, media_type="application/json")

    def _prepare(self, body: Generating, salt: str) -> tuple[list[tuple[Any, SamplingParams]], Reply]:
        each, prompts = body.params(self._engine, self._defaults, salt), body.prompts(self._engine)
        return [(prompt, params) for prompt in prompts for params in each], body.reply(self._engine, prompts)


def _model_card(name: str, context: int) -> Json:
    now = datetime.datetime.now(datetime.UTC)
    openai = {"id": name, "object": "model", "created": int(now.timestamp()), "owned_by": "specphase"}
    anthropic = {"type": "model", "display_name": name, "created_at": now.isoformat(), "lifecycle": "active"}
    return openai | anthropic | {"max_model_len": context, "max_input_tokens": context - 1}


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
