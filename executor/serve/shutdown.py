"""This module answers the requests that are still open when the server's time to drain ends."""

import asyncio

import attrs
from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from executor.serve.errors import ApiError
from executor.serve.replies import EVENT_STREAM


@attrs.frozen
class AnswerAtShutdown:
    """Uvicorn cancels those requests' tasks, and would then send a plain-text 500 or cut the stream."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        has_begun = is_streaming = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_begun, is_streaming
            await send(message)
            if message["type"] == "http.response.start":
                has_begun = True
                is_streaming = EVENT_STREAM in Headers(raw=message["headers"]).get("content-type", "")
            elif not message.get("more_body"):
                is_streaming = False

        try:
            await self.app(scope, receive, send_and_note)
        except asyncio.CancelledError:
            error = ApiError(503, "the server shut down before this request had finished", "server_shutdown")
            if not has_begun:
                await error.response(Request(scope))(scope, receive, send)
            elif is_streaming:
                await send({"type": "http.response.body", "body": scope["state"]["reply"].fail(error)})
            else:
                raise
