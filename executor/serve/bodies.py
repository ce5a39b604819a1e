"""Request bodies. An option not declared here is refused: ignoring it could change the result."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from executor import SamplingParams

MAX_CHOICES = 16  # `n`, times the number of prompts.
MAX_PREDICTION_CHARS = 65_536


class _Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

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
    content: str | list[_TextPart]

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
    stop: str | list[str] = []
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] = {}
    response_format: _Format = _Format()
    prediction: _Prediction | None = None
    # Beyond OpenAI's.
    top_k: int = 0
    min_p: float = 0.0
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    regex: str | None = None
    speculate: bool = True
    # These cannot change the result.
    user: str = ""
    metadata: dict[str, str] = {}
    store: Literal[False] = False

    def params(self, choice: int, prediction: list[int]) -> SamplingParams:
        """Each choice has a seed of its own."""
        own: dict[str, Any] = {
            "seed": None if self.seed in (None, -1) else (self.seed + choice) % 2**64,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "json_schema": self.response_format.constraint,
            "prediction": prediction,
        }
        return SamplingParams(**self.model_dump(include=_SAME_NAMES) | own | self._lengths_and_logprobs())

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
    messages: Annotated[list[_Message], Field(min_length=1)]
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


class CompletionBody(Common):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def _lengths_and_logprobs(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "logprobs": self.logprobs}

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        return (
            [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else list(prompt)
        )
