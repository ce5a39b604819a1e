"""This module answers a server's port while the model loads."""

import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn
from fastapi import Request
from starlette.types import Receive, Scope, Send

from executor.serve.errors import ApiError


async def _not_ready(scope: Scope, receive: Receive, send: Send) -> None:
    response = ApiError(503, "the model is loading", "model_loading").response(Request(scope))
    response.headers.update({"connection": "close", "retry-after": "5"})
    await response(scope, receive, send)


@contextlib.contextmanager
def answering_while_loading(listener: socket.socket) -> Iterator[None]:
    """Every route gives a 503 meanwhile. Loading keeps the main thread, where Ctrl-C can stop it."""
    config = uvicorn.Config(
        _not_ready, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    # Uvicorn closes only this copy, so later connections wait for the real server and none is refused.
    thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
