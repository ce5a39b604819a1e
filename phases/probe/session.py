"""A session sends the checks' requests within the limits, and notes the commands that repeat them."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import attrs

from phases.errors import InvalidInputError
from phases.probe.cases import Case
from phases.probe.engines import Engine
from phases.probe.replies import Body, BrokenError, GoneError, Reply, SkippedError
from phases.probe.settings import Settings

TOP_LOGPROBS = 5


class OutOfRequestsError(Exception):
    pass


def with_logprobs(body: Body) -> Body:
    chat = {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
    return body | (chat if "messages" in body else {"logprobs": TOP_LOGPROBS})


def streamed(body: Body) -> Body:
    return body | {"stream": True}


def _bare(prompt: str, chat: bool, max_tokens: int) -> Body:
    asked = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    return {**asked, "max_tokens": max_tokens, "temperature": 0}


@attrs.define
class Session:
    engine: Engine
    plain: Engine | None  # This is the same model without speculation.
    settings: Settings
    progress: Callable[[int], None]
    limit: int
    time_share: float = 1.0  # This much of the run's seconds may be used for now.
    began: float = attrs.field(factory=time.monotonic)
    sent: int = 0
    commands: list[str] = attrs.field(factory=list)  # These are the current case's.
    unsupported: dict[str, str] = attrs.field(factory=dict)  # Each feature has the reason.
    _neutral: Body = attrs.field(factory=dict)
    _baselines: dict[str, Reply] = attrs.field(factory=dict)

    def learn_features(self) -> None:
        """A feature that is refused here is left out of every case, so that it does not skip them all."""
        self._try("completions", _bare("Hello", False, 2))
        self._try("chat", _bare("Hello", True, 2))
        if len(self.unsupported) == 2:
            cause = self.unsupported["completions"]
            raise InvalidInputError(f"{self.engine.name} answers no request: {cause}")
        body = _bare("Hello", "completions" in self.unsupported, 2)
        if (reply := self._try("logprobs", with_logprobs(body))) and not reply.tokens:
            self.unsupported["logprobs"] = "the reply has none"
        if self._try("stream", streamed(body)):
            self._try("stream_options", streamed(body) | {"stream_options": {"include_usage": True}})
        # A checkpoint's own default penalty would make greedy picks disagree with their logprobs.
        if self._try("repetition_penalty", body | {"repetition_penalty": 1}):
            self._neutral = {"repetition_penalty": 1}

    def _try(self, feature: str, body: Body) -> Reply | None:
        """Only a refusal rules a feature out. If it breaks, a check will report that."""
        try:
            return self.ask(body)
        except SkippedError as error:
            self.unsupported[feature] = str(error)
        except BrokenError as error:
            if isinstance(error, GoneError) and self.sent == 1:
                raise InvalidInputError(f"cannot reach {self.engine.name}: {error}") from None
        return None

    def need(self, feature: str) -> None:
        if feature in self.unsupported:
            raise SkippedError(f"needs {feature}")

    def body(self, case: Case) -> Body:
        """Return the case's greedy request, whole and without logprobs."""
        chat = "completions" in self.unsupported or (case.chat and "chat" not in self.unsupported)
        return _bare(case.prompt, chat, case.max_tokens) | self._neutral

    def varied(self, case: Case, body: Body) -> Body:
        """Add the case's options that must not change the reply."""
        # Engines disagree on whether the tokens of a stop string have logprobs.
        if case.logprobs and "logprobs" not in self.unsupported and "stop" not in body:
            body = with_logprobs(body)
        if case.stream and "stream" not in self.unsupported:
            usage = (
                {} if "stream_options" in self.unsupported else {"stream_options": {"include_usage": True}}
            )
            body = streamed(body) | usage
        return body

    def baseline(self, body: Body) -> Reply:
        """Return the reply that others are held to, with logprobs if either engine has them."""
        if "logprobs" not in self.unsupported:
            body = with_logprobs(body)
        elif self.plain:
            return self.ask_plain(body)
        if (command := self.engine.command(body)) in self._baselines:
            self.commands.append(command)
        else:
            self._baselines[command] = self.ask(body)
        return self._baselines[command]

    def ask(self, body: Body) -> Reply:
        self._spend([self.engine.command(body)])
        return self.engine.generate(body)

    def ask_plain(self, body: Body) -> Reply:
        if self.plain is None:
            raise SkippedError("needs a second engine, without speculation")
        wanted = body if "plain logprobs" in self.unsupported else with_logprobs(body)
        try:
            try:
                self._spend([self.plain.command(wanted)])
                return self.plain.generate(wanted)
            except SkippedError as refusal:
                if wanted is body:
                    raise
                self.commands.pop()
                self._spend([self.plain.command(body)])
                reply = self.plain.generate(body)
                self.unsupported["plain logprobs"] = str(refusal)
                return reply
        except (SkippedError, BrokenError) as error:
            raise SkippedError(f"the engine without speculation: {error}") from None

    def ask_together(self, bodies: Sequence[Body]) -> list[Reply]:
        self._spend([self.engine.command(body, together=True) for body in bodies])
        with ThreadPoolExecutor(self.settings.concurrency) as pool:
            return list(pool.map(self.engine.generate, bodies))

    def abandon(self, body: Body, chunks: int) -> None:
        self._spend([self.engine.command(body, hang_up_after=chunks)])
        self.engine.abandon(body, chunks)

    def _spend(self, commands: Sequence[str]) -> None:
        seconds = self.settings.seconds
        is_late = seconds is not None and time.monotonic() - self.began > self.time_share * seconds
        if is_late or self.sent + len(commands) > self.limit:
            raise OutOfRequestsError
        self.sent += len(commands)
        self.commands += commands
        self.progress(self.sent)
