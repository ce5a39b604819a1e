"""These are the bodies of `/tokenize` and `/detokenize`, which have vLLM's fields."""

from typing import Annotated, Self

import pydantic
from pydantic import Field

from executor import Engine
from executor.serve.bodies import Body, List, Messages
from executor.serve.chat import Chat, ChatMessage
from executor.serve.errors import ApiError

MAX_TOKENS = 262_144  # A text may be longer than the context, but memory and time need a bound.


class TokenizeBody(Chat):
    model: str | None = None
    messages: Messages[ChatMessage] = []
    prompt: str | None = None
    add_special_tokens: bool = True  # A chat template writes its own.

    @pydantic.model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("give either prompt or messages")
        return self

    def tokens(self, engine: Engine) -> list[int]:
        if self.prompt is None:
            return engine.encode(self.as_conversation(), limit=MAX_TOKENS)
        ids = engine.encode(self.prompt, limit=MAX_TOKENS)  # This refuses a text that is too long.
        if self.add_special_tokens:
            return ids
        assert engine.tokenizer is not None
        return list(engine.tokenizer.encode(self.prompt, add_special_tokens=False, verbose=False))


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[List[Annotated[int, Field(ge=0)]], Field(max_length=MAX_TOKENS)]

    def text(self, engine: Engine) -> str:
        assert engine.tokenizer is not None
        if (largest := max(self.tokens, default=0)) >= len(engine.tokenizer):
            raise ApiError(400, f"tokens: {largest!s:.30} is not in the vocabulary", param="tokens")
        return str(engine.tokenizer.decode(self.tokens, clean_up_tokenization_spaces=False))
