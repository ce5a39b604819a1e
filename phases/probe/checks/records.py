"""What a reply says about itself must be true: its logprobs, its usage and its format."""

import itertools
import json
import math

import attrs

from phases.probe.cases import Case
from phases.probe.comparing import require, require_same
from phases.probe.replies import Reply, SkippedError
from phases.probe.session import Session, with_logprobs

_SLACK = 0.05  # Logprobs in half precision do not add up exactly.
_WORDS = ("red", "green", "greenish", "blue")


def logprobs(session: Session, case: Case) -> None:
    session.need("logprobs")
    body = session.body(case)
    reply = session.ask(with_logprobs(session.varied(case, body)))
    tokens, tolerance = reply.tokens or (), session.settings.tolerance
    for index, token in enumerate(tokens):
        name, top = f"token {index}, {token.text!r},", dict(token.top)
        require(
            -math.inf < token.logprob <= _SLACK, f"{name} has no valid logprob", "<= 0", str(token.logprob)
        )
        require(top, f"{name} has no top_logprobs", "the likeliest tokens", top)
        mass = sum(math.exp(min(value, 1)) for _, value in token.top)
        require(mass <= 1 + _SLACK, f"{name} has top_logprobs that add up to more than 1", "<= 1", mass)
        best = token.top[0][1]
        require(
            token.logprob <= best + _SLACK, f"{name} is likelier than its top_logprobs", top, token.logprob
        )
        require(token.logprob >= best - tolerance, f"{name} is not the greedy choice", top, token.logprob)
    if reply.completion_tokens is not None:
        missing = reply.completion_tokens - len(tokens)
        allowed = (0, 1) if reply.finish_reason == "stop" else (0,)  # The end token may have no record.
        problem = "the number of logprobs is not the number of tokens"
        require(missing in allowed, problem, reply.completion_tokens, len(tokens))
    _require_spelling(reply)
    without = session.ask(body)
    require_same(reply, without, "the reply without logprobs", tolerance)


def _require_spelling(reply: Reply) -> None:
    """Engines spell spaces, special tokens and parts of characters in many ways, but letters in one."""
    texts = [token.text for token in reply.tokens or ()]
    if reply.text.isascii() and not any(text.startswith(("<", "[", "token_id:", "bytes:")) for text in texts):
        letters = [
            "".join(c for c in text if c.isascii() and c.isalnum()) for text in (reply.text, "".join(texts))
        ]
        require(letters[0] == letters[1], "the logprobs' tokens do not spell the text", reply.text, texts)


def usage(session: Session, case: Case) -> None:
    body = session.body(case)
    first = session.baseline(body)
    again = session.ask(session.varied(case, body))
    if again.prompt_tokens is None or again.completion_tokens is None:
        raise SkippedError("the reply has no usage")
    total = again.prompt_tokens + again.completion_tokens
    require(
        again.total_tokens == total, "total_tokens is not the sum of the others", total, again.total_tokens
    )
    problem = "completion_tokens is more than max_tokens"
    require(again.completion_tokens <= case.max_tokens, problem, case.max_tokens, again.completion_tokens)
    if first.prompt_tokens is not None:
        problem = "the same prompt has another prompt_tokens"
        require(again.prompt_tokens == first.prompt_tokens, problem, first.prompt_tokens, again.prompt_tokens)
    require_same(first, again, "the same request, sent again,", session.settings.tolerance)


def schema(session: Session, case: Case) -> None:
    """The schema allows so few documents that even a reply that is cut short can be judged."""
    session.need("chat")  # Only chat has `response_format` in OpenAI's API.
    count = 1 + case.width % 3
    colours = {"type": "array", "items": {"enum": list(_WORDS)}, "minItems": count, "maxItems": count}
    form = {"type": "object", "properties": {"colours": colours}, "required": ["colours"]}
    named = {"name": "colours", "strict": True, "schema": form | {"additionalProperties": False}}
    body = session.body(attrs.evolve(case, chat=True, max_tokens=2 * case.max_tokens))
    body |= {"response_format": {"type": "json_schema", "json_schema": named}}
    body |= {"temperature": 1, "seed": case.seed} if case.seed % 2 else {}
    reply = session.ask(session.varied(attrs.evolve(case, logprobs=False), body))
    if "\\" in reply.text:
        raise SkippedError("the reply spells letters with escapes")
    allowed = [
        json.dumps({"colours": own}).replace(" ", "") for own in itertools.product(_WORDS, repeat=count)
    ]
    text = "".join(reply.text.split())
    is_valid = text in allowed if reply.finish_reason == "stop" else any(a.startswith(text) for a in allowed)
    require(is_valid, "a reply breaks its JSON schema", f"a document like {allowed[0]}", reply.summary())
