"""A replay runs the production loop, runner and drafter, and takes the target's picks from a recording.

Its clock counts what really runs, and adds the recorded cost of each step of the target.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, Unpack

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend, Contents, Outputs
from executor.backends.batch import Batch
from executor.bench.recording import Recording, TargetCosts
from executor.drafters.base import Drafter
from executor.engine.drafters import Draft, Member, members_of
from executor.engine.engine import Engine
from executor.engine.options import Options
from executor.models.checkpoint import Checkpoint
from executor.models.tokenization import Tokenizer
from executor.runner.carry import Carry
from executor.runner.inputs import Inputs
from executor.runner.runner import Runner
from phases import (
    Attention,
    Config,
    Entry,
    Executor,
    ExtendOutcome,
    ExtendPlan,
    Forward,
    InvalidInputError,
    Loop,
    SamplingParams,
    Step,
    Table,
    TargetOutcome,
)
from phases.plans import Plan

P = TypeVar("P", bound=Plan)
T = TypeVar("T", bound=TargetOutcome)

# A request's prompt and options have this prompt and output together.
Texts = dict[tuple[tuple[int, ...], SamplingParams], list[int]]


@attrs.define
class Clock:
    real: Callable[[], float] = time.perf_counter
    ahead: float = 0.0

    def __call__(self) -> float:
        return self.real() + self.ahead

    @contextlib.contextmanager
    def taking(self, seconds: float) -> Iterator[None]:
        """The block counts as `seconds` long, however long it really takes."""
        end = self() + seconds
        yield
        self.ahead += end - self()


class Replayer(Runner):
    """This runner takes one request at a time. Its logits allow only the token that was recorded."""

    def __init__(self, live: Runner, config: Config, texts: Texts, costs: TargetCosts, clock: Clock) -> None:
        vars(self).update(vars(live))
        self._live, self._config, self._texts, self._costs, self._clock = live, config, texts, costs, clock
        # A head that attends to the target's KV needs the target to write it, round by round.
        self._runs_target = bool(live.capabilities.drafter and live.capabilities.drafter.reads_target_kv)
        if not self._runs_target:
            self.capabilities = attrs.evolve(live.capabilities, kernels=(), recurrent=False)
        self.text: list[int] = []
        self._tokens = torch.empty(0)  # This is the text, on the device.
        self._features: Tensor | None = None  # [the text's tokens but the last, feature size]

    def _run_target(self, plan: P, prepare: Callable[[P, Backend], Inputs], outcome_type: type[T]) -> T:
        (entry,), costs = plan.entries, self._costs
        prefills = isinstance(plan, ExtendPlan)
        seconds = plan.rows * costs.prefill_s_per_token
        with self._clock.taking(seconds if prefills else costs.round_seconds(entry.start, plan.rows)):
            if entry.start == 0:
                self._turn_to(entry, needs_features=plan.feature_size > 0 and not self._runs_target)
            if len(entry.tokens) >= len(self.text):
                raise InvalidInputError("the recorded output ends before its request does")
            return super()._run_target(plan, prepare, outcome_type)

    def _forward(self, batch: Batch, contents: Contents) -> tuple[Outputs, Forward]:
        """A row gets what the text's token at its depth got. That is right for any row that is accepted."""
        (rows,), (end,), device = batch.rows, batch.kv_lens, self._backend.device
        depths = torch.arange(rows, device=device) if contents.mask is None else contents.mask.sum(1) - 1
        positions = (end - rows + depths).clamp(max=len(self.text) - 2)
        picking = positions if contents.logit_rows is None else positions[contents.logit_rows]
        logits = torch.full((len(picking), self.capabilities.vocab_size), -torch.inf, device=device)
        logits.scatter_(1, self._tokens[picking + 1, None], 0.0)
        if self._runs_target:
            outputs, forward = super()._forward(batch, contents)
            return Outputs(logits, outputs.features), forward
        nothing = Attention(batch.rows, batch.kv_lens, ())
        features = None if self._features is None else self._features[positions]
        return Outputs(logits, features), Forward("recording", nothing, nothing)

    def _turn_to(self, entry: Entry, *, needs_features: bool) -> None:
        if (text := self._texts.get(_key(entry.tokens[: entry.prompt_len], entry.params))) is None:
            raise InvalidInputError("the recording has no output for this prompt with these options")
        if text is not self.text:  # Modes take turns on a text, and share its features.
            self._features = self._features_of(text[:-1]) if needs_features else None
            self.text, self._tokens = text, self._backend.upload(text)

    def _features_of(self, tokens: Sequence[int]) -> Tensor:
        """The live target reads the whole text as a prompt."""
        chunks = []

        def keep(step: Step) -> None:
            if step.exception:
                raise step.exception
            if isinstance(step.outcome, ExtendOutcome) and isinstance(carry := step.outcome.carry, Carry):
                assert carry.features is not None
                chunks.append(carry.features)

        loop = Loop(self._live, self._config, observers=[keep])
        loop.submit(tokens, SamplingParams(max_tokens=1, speculate=False))
        while loop.busy:
            loop.step()
        return torch.cat(chunks)


class ReplayEngine(Engine):
    """It answers only the recording's requests. Their statistics are a live run's, with predicted times."""

    def __init__(
        self,
        target: Checkpoint,
        recording: Recording,
        params: Iterable[SamplingParams],
        *,
        draft: Draft = None,
        backend: str | Backend = "auto",
        tokenizer: Tokenizer | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Each of the recording's texts has its options in `params`."""
        target = target.with_eos_of(tokenizer)
        own = target.description.vocab_size, sorted(target.eos_token_ids)
        if own != (recording.vocab_size, recording.eos_token_ids):
            raise InvalidInputError(
                f"{target.name} has other tokens than the recorded {recording.setup.model!r:.100}"
            )
        self._texts: Texts = {
            _key(text.prompt, each): [*text.prompt, *text.output]
            for text, each in zip(recording.texts, params, strict=True)
        }
        self._costs, self.clock = recording.costs, Clock()
        options["max_context"], options["chunk_tokens"] = recording.max_context, recording.chunk_tokens
        options["max_batch"], options["overlap"], options["prefix_cache"] = 1, False, False
        members = members_of(draft)
        self.has_one_drafter = len(members) == 1
        if not any(map(_needs_the_target, members)):
            target, options["quantize"] = _without_weights(target), None
        super().__init__(target, draft=draft, backend=backend, tokenizer=tokenizer, **options)

    def _new_loop(self, executor: Executor, config: Config, table: Table) -> Loop:
        assert isinstance(executor, Runner)
        if not isinstance(executor, Replayer):
            executor = Replayer(executor, config, self._texts, self._costs, self.clock)
        return Loop(executor, config, table, decode=self._vocabulary, clock=self.clock)


def _key(prompt: Sequence[int], params: SamplingParams) -> tuple[tuple[int, ...], SamplingParams]:
    return tuple(prompt), attrs.evolve(params, speculate=True)


def _needs_the_target(member: Member) -> bool:
    if isinstance(member, Drafter):
        return member.capabilities.needs_target_features
    return not isinstance(member, Checkpoint)


def _without_weights(target: Checkpoint) -> Checkpoint:
    """An engine needs some target. This one has the real one's tokens and context, and next to no size."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    described = target.description
    tiny = sizes | {"vocab_size": described.vocab_size, "max_position_embeddings": described.max_context}
    stand_in = Checkpoint.random(tiny | {"tie_word_embeddings": True})
    return attrs.evolve(stand_in, name=target.name, eos_token_ids=target.eos_token_ids)
