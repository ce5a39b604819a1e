"""This module reads request bodies. It refuses an unknown option, since ignoring one could change the result.

Parsing holds the interpreter's lock, which the engine needs too. So the work is bounded whatever a body
holds: its structure is counted first, and a list is refused at its first wrong item.
"""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

import attrs
import pydantic
from pydantic import Field

from executor import SamplingParams
from executor.serve.errors import ApiError

MAX_CHOICES = 16  # This bounds `n` times the number of prompts.
MAX_PREDICTION_CHARS = 65_536
MAX_NODES = 16_384  # This bounds a body's arrays, objects and fields, which cost far more than numbers.
UNSEEDED = -1

Item = TypeVar("Item")
_List = Annotated[list[Item], Field(fail_fast=True)]


def _count_nodes(text: str) -> int:
    """Counts JSON's arrays, objects and fields without building them."""
    # With the escapes gone, each quote begins or ends a string.
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    return sum(map(outside_strings.count, "[{:"))


class _Body(pydantic.BaseModel):
    # With any bound on its length, pydantic also refuses a string that is not valid Unicode.
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, str_min_length=0)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )


class _TextPart(_Body):
    type: Literal["text"]
    text: str


class _Content(_Body):
    content: str | _List[_TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class _Message(_Content):
    role: Literal["system", "developer", "user", "assistant"]


class _Prediction(_Content):
    type: Literal["content"]


class _Schema(_Body):
    name: str = ""
    description: str = ""
    strict: bool = False  # The schema is always enforced.
    schema_: dict[str, Any] = Field({}, alias="schema")


class _Format(_Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    @pydantic.model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> "_Format":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("give json_schema if and only if the type is json_schema")
        return self

    @property
    def constraint(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        return (self.json_schema and self.json_schema.schema_) or {"type": "object"}


class _StreamOptions(_Body):
    include_usage: bool = False


class Common(_Body):
    model: str
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: float = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: str | _List[str] = []
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] = {}
    response_format: _Format = _Format()
    prediction: _Prediction | None = None
    # These are not in OpenAI's API.
    top_k: int = 0
    min_p: float = 0.0
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    stop_token_ids: _List[int] = []
    ignore_eos: bool = False
    regex: str | None = None
    speculate: bool = True
    # These cannot change the result.
    user: str = ""
    cache_salt: str | None = None
    metadata: dict[str, str] = {}
    store: Literal[False] = False

    @classmethod
    def parse(cls, content: bytearray) -> Self:
        try:
            text = content.decode("utf-8-sig")
            if _count_nodes(text) > MAX_NODES:
                raise ApiError(400, f"the body has more than {MAX_NODES} arrays, objects and fields in all")
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body: Invalid JSON: {error!s:.200}") from None
        return cls.model_validate(data)

    def params(self, prediction: list[int], cache_salt: str) -> list[SamplingParams]:
        """Returns each choice's options. They differ only in their seeds."""
        shared = SamplingParams(
            **{name: getattr(self, name) for name in _SAME_NAMES},
            **self._lengths_and_logprobs(),
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            json_schema=self.response_format.constraint,
            prediction=prediction,
            cache_salt=cache_salt,
        )
        if self.seed is None or self.seed == UNSEEDED:
            return [shared] * self.n
        # Noise uses a seed's low 64 bits, and this way no choice of a negative seed lands on `UNSEEDED`.
        return [attrs.evolve(shared, seed=(self.seed + choice) % 2**64) for choice in range(self.n)]

    def _lengths_and_logprobs(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError


_SAME_NAMES = {
    "temperature", "top_p", "stop", "frequency_penalty", "presence_penalty", "top_k", "min_p", "min_tokens",
    "repetition_penalty", "stop_token_ids", "ignore_eos", "regex", "speculate",
}  # fmt: skip


class ChatBody(Common):
    messages: Annotated[_List[_Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @pydantic.model_validator(mode="after")
    def _top_logprobs_need_logprobs(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def _lengths_and_logprobs(self) -> dict[str, Any]:
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return {"max_tokens": most, "logprobs": self.top_logprobs if self.logprobs else None}

    @property
    def prompts(self) -> list[Any]:
        return [[{"role": m.role.replace("developer", "system"), "content": m.text} for m in self.messages]]


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


class CompletionBody(Common):
    prompt: Annotated[
        _List[str | _List[int]], Field(max_length=MAX_CHOICES), pydantic.BeforeValidator(_as_batch)
    ]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def _lengths_and_logprobs(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "logprobs": self.logprobs}

    @property
    def prompts(self) -> list[Any]:
        return self.prompt
