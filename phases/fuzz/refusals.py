"""A request on either side of each limit must be taken or refused, and a refusal must queue nothing."""

from collections.abc import Iterator, Sequence

from phases.errors import InvalidInputError
from phases.fuzz.failures import BrokenError
from phases.fuzz.properties import Property
from phases.host.config import Config
from phases.host.params import MAX_TOKEN_IDS, SamplingParams
from phases.loop import Loop

_PLAIN = SamplingParams()


def audit_refusals(loop: Loop, config: Config, vocab_size: int) -> None:
    for what, prompt, params, valid in _edges(config, vocab_size):
        before = loop.submitted
        try:
            if valid:
                loop.check(prompt, params)
            else:
                loop.submit_all([([0], _PLAIN), (prompt, params)])
        except InvalidInputError as error:
            if valid or loop.submitted != before:
                raise BrokenError(Property.REFUSAL, f"{what} was not refused cleanly: {error}") from None
        else:
            if not valid:
                raise BrokenError(Property.REFUSAL, f"{what} was taken")


def _edges(config: Config, vocab_size: int) -> Iterator[tuple[str, Sequence[int], SamplingParams, bool]]:
    room = min(config.max_context, config.kv_tokens)
    for length in (0, 1, room - 1, room):
        yield f"a prompt of {length} tokens", [0] * length, _PLAIN, 0 < length < room
    for token in (0, vocab_size - 1, vocab_size):
        valid = token < vocab_size
        yield f"a prompt with token {token}", [token], _PLAIN, valid
        yield f"stop token {token}", [0], SamplingParams(stop_token_ids=[0, token]), valid
        yield f"a bias on token {token}", [0], SamplingParams(logit_bias={0: 1, token: 1}), valid
        yield f"a prediction of token {token}", [0], SamplingParams(prediction=[0, token]), valid
    others = [token for token in range(vocab_size) if token not in config.eos_token_ids]
    for stops in (others, others[1:]) if len(others) <= MAX_TOKEN_IDS else ():
        for least in (0, 1):
            params = SamplingParams(min_tokens=least, stop_token_ids=stops)
            yield (
                f"min_tokens={least} with {len(stops)} stop tokens",
                [0],
                params,
                not least or stops != others,
            )
