"""Under the `one-commit` rule, tokens join a request singly, up to the first ending.

All output derives from this one commit.
"""

from phases.host.results import DrafterStats, Event, FinishReason, Result, Stats
from phases.outcomes import Pick
from phases.requests import Change, Request, State


def commit(request: Request, pick: Pick, eos_token_ids: frozenset[int], now: float) -> Event:
    params, scores = request.params, request.prompt_logprobs if request.is_scoring else None
    if request.first_token_at is None:
        request.first_token_at = now

    pieces: list[str] = []
    reason: FinishReason | None = None
    for token in pick.tokens[: -1 if pick.error else None]:
        request.tokens.append(token)
        if token in params.stop_token_ids or (token in eos_token_ids and not params.ignore_eos):
            piece, stopped = request.stream.rest(), True
        else:
            may_stop = len(request.tokens) - request.prompt_len > params.min_tokens
            piece, stopped = request.stream.push(token, may_stop=may_stop)
        reason = "stop" if stopped else "length" if len(request.tokens) >= request.limit else None
        pieces.append(piece + request.stream.rest() if reason == "length" else piece)
        if reason:
            request.change(Change.END)
            break

    error = None if reason else pick.error
    count, rest = len(pieces), "" if error is None else request.stream.rest()
    if error is not None:
        reason = "error"
        request.change(Change.FAIL)
    logprobs = None if pick.logprobs is None else pick.logprobs[:count]
    request.pieces += [*pieces, rest] if rest else pieces
    request.logprobs += logprobs or ()
    request.runs.append(min(count, len(pick.path)))
    return Event(
        request_id=request.id,
        token_ids=pick.tokens[:count],
        text="".join(pieces) + rest,
        drafted=tuple(index < len(pick.path) for index in range(count)),
        pieces=tuple(pieces),
        logprobs=logprobs,
        result=_result(request, reason, now, error) if reason else None,
        prompt_logprobs=None if scores is None else tuple(scores),
    )


def cut_short(request: Request, now: float, error: str | None = None) -> Event:
    """End a request between tokens. That is an abort, or a failure if there is an `error`."""
    if request.state is not State.FINISHED:  # An interrupt may have come between its end and its result.
        request.change(Change.ABORT if error is None else Change.FAIL)
    request.drafts.pop(len(request.runs), None)  # It may also have come between a draft and its commit.
    rest = request.stream.rest()
    request.pieces.append(rest)
    result = _result(request, "abort" if error is None else "error", now, error)
    return Event(request.id, (), rest, (), (), None if request.params.logprobs is None else (), result)


def _result(request: Request, reason: FinishReason, now: float, error: str | None = None) -> Result:
    admitted = now if request.admitted_at is None else request.admitted_at
    first_token = now if request.first_token_at is None else request.first_token_at
    runs = request.runs
    by_drafter: dict[str, DrafterStats] = {}
    for number, (name, nodes) in request.drafts.items():
        own = by_drafter.get(name, DrafterStats(0, 0, 0))
        by_drafter[name] = DrafterStats(own.drafts + 1, own.drafted + nodes, own.accepted + runs[number])
    return Result(
        token_ids=request.tokens[request.prompt_len :],
        text="".join(request.pieces),
        finish_reason=reason,
        logprobs=None if request.params.logprobs is None else request.logprobs,
        stats=Stats(
            drafted=sum(nodes for _, nodes in request.drafts.values()),
            accepted=sum(runs),
            target_passes=len(runs),
            prefill_seconds=first_token - admitted,
            decode_seconds=now - first_token,
            drafts=len(request.drafts),
            accepted_by_depth=tuple(
                sum(run > depth for run in runs) for depth in range(max(runs, default=0))
            ),
            by_drafter=by_drafter,
            cached_tokens=request.cached_tokens,
            preemptions=request.preemptions,
            drafter_prefill_seconds=request.drafter_prefill_seconds,
            drafter_failures=int(request.drafter_failed),
        ),
        prompt_tokens=request.prompt_len,
        error=error,
        stop_string=request.stream.stopped_by,
        prompt_logprobs=None if request.is_scoring else request.prompt_logprobs,
        seed=request.params.seed,
    )
