"""This module turns one request's events into OpenAI's responses."""

import asyncio
import itertools
import json
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from executor import Event, PredictionDrafter, Result, Stream
from executor.serve.bodies import ChatBody, Common
from executor.serve.errors import ApiError
from phases import TokenLogprob

Json = dict[str, Any]

EVENT_STREAM = "text/event-stream"
LAST_EVENT = b"data: [DONE]\n\n"


def server_sent(chunk: Json) -> bytes:
    return f"data: {json.dumps(chunk)}\n\n".encode()


class Reply:
    def __init__(
        self, body: Common, token_bytes: Callable[[int], bytes], ended: Callable[[Result], None]
    ) -> None:
        self._body, self._token_bytes, self._ended = body, token_bytes, ended
        self._is_chat = isinstance(body, ChatBody)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model,
        }
        self._results: dict[int, Result] = {}
        self._shown: Counter[int] = Counter()  # Characters of tokens so far, by choice.

    async def whole(self, stream: Stream) -> list[bytes]:
        """Returns the reply's JSON in pieces.

        Logprobs are encoded as they arrive. There can be millions, and encoding them at the end would stop
        every other stream meanwhile.
        """
        choices: dict[int, Json] = {}
        logprobs: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        async for index, event in self._events(stream):
            result = event.result
            choices[index] = self._choice(
                index, result.text if result else "", event.logprobs, result, "message"
            )
            for name, items in (choices[index].pop("logprobs") or {}).items():
                logprobs[index][name].append(json.dumps(items)[1:-1])

        kind = "chat.completion" if self._is_chat else "text_completion"
        pieces = [_left_open({**self._head, "object": kind, "usage": self._usage()}, "choices") + b"["]
        for index, choice in sorted(choices.items()):
            arrays = ",".join(f'"{name}":[{",".join(runs)}]' for name, runs in logprobs[index].items())
            own = f"{{{arrays}}}" if arrays else "null"
            pieces.append(b"," * (index > 0) + _left_open(choice, "logprobs") + own.encode() + b"}")
            await asyncio.sleep(0)
        return [*pieces, b"]}"]

    async def chunks(self, stream: Stream) -> AsyncIterator[Json]:
        head = {**self._head, "object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        for index in range(self._body.n if self._is_chat else 0):
            opening = {"role": "assistant", "content": ""}
            yield {
                **head,
                "choices": [{"index": index, "delta": opening, "logprobs": None, "finish_reason": None}],
            }
        async for index, event in self._events(stream):
            choice = self._choice(index, event.text, event.logprobs, event.result, "delta")
            yield {**head, "choices": [choice]}
        if self._body.stream_options.include_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    async def _events(self, stream: Stream) -> AsyncIterator[tuple[int, Event]]:
        async with stream:
            async for index, event in stream:
                if (result := event.result) is not None:
                    self._results[index] = result
                    self._ended(result)
                    if result.finish_reason not in ("stop", "length"):
                        raise ApiError(500, result.error or "the request was aborted")
                yield index, event

    def _choice(
        self,
        index: int,
        text: str,
        logprobs: Sequence[TokenLogprob] | None,
        result: Result | None,
        field: str,
    ) -> Json:
        choice: Json = {"index": index, "finish_reason": result and result.finish_reason}
        if self._is_chat:
            role = {"role": "assistant"} if field == "message" else {}  # A stream's first chunks have it.
            records = logprobs and {"content": [self._chat_logprob(record) for record in logprobs]}
            return choice | {field: role | {"content": text}, "logprobs": records or None}
        return choice | {"text": text, "logprobs": self._text_logprobs(index, logprobs) if logprobs else None}

    def _token(self, token: int) -> str:
        return self._token_bytes(token).decode(errors="backslashreplace")

    def _chat_logprob(self, record: TokenLogprob) -> Json:
        def described(token: int, logprob: float) -> Json:
            return {"token": self._token(token), "logprob": logprob, "bytes": list(self._token_bytes(token))}

        alternatives = list(itertools.starmap(described, record.top))
        return described(record.token_id, record.logprob) | {"top_logprobs": alternatives}

    def _text_logprobs(self, index: int, records: Sequence[TokenLogprob]) -> Json:
        # A character starts with any byte but a continuation byte.
        sizes = (sum(byte >> 6 != 2 for byte in self._token_bytes(record.token_id)) for record in records)
        *offsets, self._shown[index] = itertools.accumulate(sizes, initial=self._shown[index])
        return {
            "tokens": [self._token(record.token_id) for record in records],
            "token_logprobs": [record.logprob for record in records],
            "top_logprobs": [
                {self._token(token): logprob for token, logprob in (*r.top, (r.token_id, r.logprob))}
                for r in records
            ],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        results = self._results.values()
        firsts = [result for index, result in self._results.items() if index % self._body.n == 0]
        prompt, output = sum(r.prompt_tokens for r in firsts), sum(len(r.token_ids) for r in results)
        predicted = [own for r in results if (own := r.stats.by_drafter.get(PredictionDrafter.name))]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(result.stats.cached_tokens for result in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(own.accepted for own in predicted),
                "rejected_prediction_tokens": sum(own.drafted - own.accepted for own in predicted),
            },
        }


def _left_open(fields: Json, last: str) -> bytes:
    """Encodes an object up to the value of one more field."""
    return f'{json.dumps(fields)[:-1]}, "{last}": '.encode()
