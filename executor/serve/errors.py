"""This module gives errors OpenAI's shape."""

import json
from typing import Any

import pydantic
from fastapi import Response
from starlette.exceptions import HTTPException

from executor import QueueFullError
from phases import InvalidInputError, RankError

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def response(self) -> Response:
        return Response(json.dumps(self.body), self.status, media_type="application/json")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case pydantic.ValidationError():
            # Each member of a union reports, under its own name, and the one that was meant gets furthest.
            fault = max(error.errors(include_url=False), key=lambda fault: len(fault["loc"]))
            path = [part for part in map(str, fault["loc"]) if not part.endswith(("]", "constrained-str"))]
            param = ".".join(path)[:200] or None
            reason = "this option is not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
            return ApiError(400, f"{param or 'the body'}: {reason}", param=param)
        case InvalidInputError():
            return ApiError(400, str(error))
        case QueueFullError():
            return ApiError(429, str(error), "rate_limit_exceeded")
        case RankError():
            return ApiError(503, "the engine has lost one of its ranks")
    return ApiError(500, f"the engine failed: {type(error).__name__}")
