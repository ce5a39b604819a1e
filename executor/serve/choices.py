"""Chat Completions and Completions share these options, and a reply that is a list of choices."""

import asyncio
import json
import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from executor import Engine, Event, PredictionDrafter, Result, Stream
from executor.serve.bodies import Body, Json, List, Text, joined
from executor.serve.errors import ApiError
from executor.serve.generating import Generating
from executor.serve.replies import Reply

MAX_CHOICES = 16  # This bounds `n` times the number of prompts.
MAX_PREDICTION_CHARS = 65_536

_DONE = b"data: [DONE]\n\n"


class _Prediction(Body):
    type: Literal["content"]
    content: Text

    def ids(self, engine: Engine) -> list[int]:
        if len(text := joined(self.content)) > MAX_PREDICTION_CHARS:
            message = f"a prediction has at most {MAX_PREDICTION_CHARS} characters"
            raise ApiError(400, message, param="prediction")
        assert engine.tokenizer is not None
        return list(engine.tokenizer.encode(text, add_special_tokens=False, verbose=False))


class _Schema(Body):
    schema_: Json = Field({}, alias="schema")  # It is enforced, whatever `strict` says.


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    @pydantic.model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> "_Format":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("give json_schema if and only if the type is json_schema")
        return self

    @property
    def constraint(self) -> Json | None:
        if self.type == "text":
            return None
        return (self.json_schema and self.json_schema.schema_) or {"type": "object"}


class _StreamOptions(Body):
    include_usage: bool = False


class ChoicesBody(Generating):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: _StreamOptions = _StreamOptions()
    stop: str | List[str] = []
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] = {}
    response_format: _Format = _Format()
    prediction: _Prediction | None = None
    return_token_ids: bool = False

    @property
    def choices(self) -> int:
        return self.n

    def options(self, engine: Engine) -> dict[str, Any]:
        return {
            "stop": self.stop,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "json_schema": self.response_format.constraint,
            "prediction": self.prediction and self.prediction.ids(engine),
        }


class ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoicesBody, engine: Engine) -> None:
        super().__init__()
        self._n, self._include_usage = body.n, body.stream_options.include_usage
        self._token_bytes, self._returns_ids = engine.token_bytes, body.return_token_ids
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model,
        }

    @abstractmethod
    def _deltas(self, index: int, event: Event) -> Iterator[Json]:
        """Yield the choices of the stream's chunks for this event."""

    @abstractmethod
    def _choice(self, index: int, result: Result) -> Json:
        """Return a whole choice, but for its logprobs."""

    async def whole(self, stream: Stream) -> list[bytes]:
        """Logprobs are encoded as they arrive, since millions at the end would stop other streams."""
        logprobs: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        async with stream:
            async for index, event in stream:
                self._note(index, event)
                for delta in self._deltas(index, event):
                    for name, items in (delta["logprobs"] or {}).items():
                        logprobs[index][name].append(json.dumps(items)[1:-1])
                    await asyncio.sleep(0)

        head = {**self._head, "object": self.whole_object, "usage": self._usage(), **self._said_once()}
        pieces = [_left_open(head, "choices") + b"["]
        for index, result in sorted(self.results.items()):
            arrays = ",".join(f'"{name}":[{",".join(runs)}]' for name, runs in logprobs[index].items())
            own = f"{{{arrays}}}" if arrays else "null"
            choice = _left_open(self._choice(index, result), "logprobs")
            pieces.append(b"," * (index > 0) + choice + own.encode() + b"}")
            await asyncio.sleep(0)
        return [*pieces, b"]}"]

    def _said_once(self) -> Json:
        """Return more fields for a whole reply, or for the first chunk of a stream."""
        return {}

    def _ids(self, **fields: Sequence[int]) -> Json:
        return dict(fields) if self._returns_ids else {}

    def _opening(self) -> Iterator[bytes]:
        yield from ()

    def _chunks(self, index: int, event: Event) -> Iterator[bytes]:
        return (self._chunk(choices=[delta]) for delta in self._deltas(index, event))

    def _closing(self) -> Iterator[bytes]:
        if self._include_usage:
            yield self._chunk(choices=[], usage=self._usage())
        yield _DONE

    def _keep_alive(self) -> bytes:
        return b": working\n\n"

    def _failure(self, error: ApiError) -> bytes:
        return _data(error.for_openai) + _DONE

    def _chunk(self, **fields: Any) -> bytes:
        return _data({**self._head, "object": self.chunk_object, **fields})

    def _token(self, token: int) -> str:
        return self._token_bytes(token).decode(errors="backslashreplace")

    def _output_tokens(self) -> int:
        return sum(len(result.token_ids) for result in self.results.values())

    def _usage(self) -> Json:
        results = self.results.values()
        firsts = [result for index, result in self.results.items() if index % self._n == 0]
        prompt, output = sum(result.prompt_tokens for result in firsts), self._output_tokens()
        predicted = [own for r in results if (own := r.stats.by_drafter.get(PredictionDrafter.name))]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(result.stats.cached_tokens for result in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(result.reasoning_tokens for result in results),
                "accepted_prediction_tokens": sum(own.accepted for own in predicted),
                "rejected_prediction_tokens": sum(own.drafted - own.accepted for own in predicted),
            },
        }


def _data(chunk: Json) -> bytes:
    return f"data: {json.dumps(chunk)}\n\n".encode()


def _left_open(fields: Json, last: str) -> bytes:
    """Encodes an object up to the value of one more field."""
    return f'{json.dumps(fields)[:-1]}, "{last}": '.encode()
