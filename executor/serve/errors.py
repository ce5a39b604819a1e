"""This module gives errors OpenAI's shape, or Anthropic's."""

import json
import re
from typing import Any

import pydantic
from fastapi import Request, Response
from starlette.exceptions import HTTPException

from executor import QueueFullError
from phases import ContextLengthError, InvalidInputError, RankError

_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_UNION_MEMBER = re.compile(
    r"^_[A-Z]|\]$|constrained-str$"
)  # Pydantic puts these in a path, among the fields.
_TOO_LONG = "context_length_exceeded"


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # This API has no codes, so its clients look for these words before they shorten a conversation.
        message = "prompt is too long: " * (self.code == _TOO_LONG) + str(self)
        return {"type": "error", "error": {"type": kind, "message": message, "code": self.code}}

    def response(self, request: Request) -> Response:
        is_anthropic = "anthropic-version" in request.headers or "/v1/messages" in request.scope["path"]
        body = self.for_anthropic if is_anthropic else self.for_openai
        return Response(json.dumps(body), self.status, media_type="application/json")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException(status_code=404):
            return ApiError(404, "this server has no such route", "unknown_url")
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case pydantic.ValidationError():
            return _naming_the_field(error)
        case ContextLengthError():
            return ApiError(400, str(error), _TOO_LONG)
        case InvalidInputError():
            return ApiError(400, str(error))
        case QueueFullError():
            return ApiError(429, str(error), "rate_limit_exceeded")
        case RankError():
            return ApiError(503, "the engine has lost one of its ranks")
    return ApiError(500, f"the engine failed: {type(error).__name__}")


def _naming_the_field(error: pydantic.ValidationError) -> ApiError:
    # Each member of a union reports, under its own name, and the one that was meant gets furthest.
    fault = max(error.errors(include_url=False), key=lambda fault: len(fault["loc"]))
    path = [part for part in map(str, fault["loc"]) if not _UNION_MEMBER.search(part)]
    details, reason = fault.get("ctx", {}), fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "literal_error":
        reason = f"{fault['input']!r:.60} is not supported, only {details['expected']}"
    elif fault["type"] == "union_tag_invalid":
        reason = f"{details['tag']!r:.60} is not supported, only {details['expected_tags']}"
    elif fault["type"] == "unsupported":
        path.append(details["name"])
    param = ".".join(path)[:200] or None
    return ApiError(400, f"{param or 'the body'}: {reason}", param=param)
