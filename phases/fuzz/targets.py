"""A target is what the fuzzer is pointed at."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence

import attrs

from phases import toy
from phases.fuzz.cases import DrafterKind, DrafterSetup, Setup
from phases.fuzz.properties import SHIPPED_POLICIES, Property, policies_named
from phases.host.config import Config
from phases.host.params import SamplingParams
from phases.loop import Loop
from phases.machine.rows import Phase, Table
from phases.plans import DraftPlan, Proposal
from phases.protocol import Executor
from phases.table import TABLE
from phases.toy import Aim, HeadDrafter, ModelDrafter, Output, ToyDrafter, ToyExecutor, ToyModel


class Target(ABC):
    """A subclass sets `vocab_size` and writes `executor`. The rest has defaults."""

    vocab_size: int
    eos_token_ids: frozenset[int] = frozenset()
    table: Table = TABLE
    tolerance: float = 0.0  # Rounding may move a logit this far. With 0, outputs must be identical.
    without: Collection[str] = ()  # No request has these options. With "temperature", all are greedy.
    skip: Collection[str] = ()  # These policies are not checked.

    @abstractmethod
    def executor(self, setup: Setup, config: Config) -> Executor:
        """Build an executor with empty KV. It may ignore the set-up's drafter, buckets, state and windows."""

    def config(self, setup: Setup) -> Config:
        return Config(
            max_context=setup.max_context,
            pages=setup.pages,
            page_size=setup.page_size,
            max_batch=setup.max_batch,
            chunk_tokens=setup.chunk_tokens,
            max_slowdown=setup.max_slowdown,
            shape=setup.shape,
            adapt=bool(setup.timings),
            draft_len_schedule=dict(setup.schedule),
            overlap=setup.overlap,
            mixed=setup.mixed and Phase.MIXED in self.table.states,
            prefix_cache=setup.prefix_cache,
            eos_token_ids=self.eos_token_ids,
            saved_states=setup.saved_states,
            save_interval=setup.save_interval,
            resume_margin=setup.resume_margin,
            window_requests=setup.window_requests,
        )

    def loop(self, executor: Executor, config: Config, rank: int) -> Loop:
        return Loop(executor, config, self.table, decode=self.decode, rank=rank)

    def decode(self, tokens: Sequence[int]) -> str:
        return toy.decode([token % toy.VOCAB_SIZE for token in tokens])

    def plain(self, setup: Setup, prompt: Sequence[int], params: SamplingParams) -> Output:
        """Run the request alone as the oracle: in one chunk, with no drafter, overlap or padding."""
        alone = attrs.evolve(setup, drafter=None, overlap=False, batch_sizes=(), chunk_tokens=len(prompt))
        config = self.config(alone)
        loop = Loop(self.executor(alone, config), config, decode=self.decode)
        loop.submit(prompt, params)
        while True:
            for event in loop.step():
                if (result := event.result) is not None:
                    if result.error:
                        raise RuntimeError(f"the plain run failed: {result.error}")
                    return Output(result.token_ids, result.text, result.finish_reason, result.logprobs)

    def near_tie(
        self, setup: Setup, prompt: Sequence[int], params: SamplingParams, expected: Sequence[int], token: int
    ) -> bool:
        """Say whether rounding could have put `token` in place of the last `expected` output token."""
        for nudged, change in ((token, self.tolerance), (expected[-1], -self.tolerance)):
            bias = max(-100.0, min(100.0, params.logit_bias.get(nudged, 0.0) + change))
            options = attrs.evolve(params, logit_bias=params.logit_bias | {nudged: bias})
            if self.plain(setup, prompt, options).token_ids[: len(expected)] != list(expected):
                return True
        return False

    def never_rejected(self, setup: Setup) -> bool:
        """Say whether the drafter is an exact copy of the target, so that its best path must be accepted."""
        return False

    def wrong_draft(self, setup: Setup, plan: DraftPlan, proposal: Proposal) -> str | None:
        """Describe a node that a fresh drafter, given only the node's ancestors, would not propose."""
        return None

    def skipped(self, also: Iterable[str] = ()) -> frozenset[Property]:
        """Return every policy that goes unchecked."""
        named = frozenset(policies_named([*self.skip, *also]))
        return named if self.table == TABLE else named | SHIPPED_POLICIES


def toy_drafter(wish: DrafterSetup) -> ToyDrafter:
    kind = {
        DrafterKind.STATELESS: ToyDrafter,
        DrafterKind.MODEL: ModelDrafter,
        DrafterKind.HEAD: HeadDrafter,
        DrafterKind.BLOCK: toy.BlockDrafter,
        DrafterKind.ASSISTANT: toy.AssistantDrafter,
    }
    abilities = wish.supports_trees, wish.supports_overlap, wish.max_context, wish.cuts_by_confidence
    return kind[wish.kind](
        wish.aim,
        *abilities,
        windows=wish.windows,
        recurrent=wish.recurrent,
        drafts_for_free=wish.drafts_for_free,
    )


@attrs.frozen(kw_only=True)
class ToyTarget(Target):
    """The toy has an oracle that does not use the loop. Swap in your own table, drafter or subclass."""

    vocab_size = toy.VOCAB_SIZE
    eos_token_ids = frozenset({toy.EOS})

    table: Table = TABLE
    drafter: Callable[[DrafterSetup], ToyDrafter] = toy_drafter
    executor_type: type[ToyExecutor] = ToyExecutor
    without: Collection[str] = ()
    skip: Collection[str] = ()

    def executor(self, setup: Setup, config: Config) -> Executor:
        wish, windows = setup.drafter, setup.windows
        if self.table.stages:  # A stage of its own may plan more rows than a window's pool has room for.
            wish, windows = wish and attrs.evolve(wish, windows=()), ()
        model = ToyModel(recurrent=setup.recurrent, windows=windows)
        return self.executor_type(config, self.drafter(wish) if wish else None, model, setup.batch_sizes)

    def plain(self, setup: Setup, prompt: Sequence[int], params: SamplingParams) -> Output:
        return toy.plain_output(ToyModel(), self.config(setup), prompt, params)

    def never_rejected(self, setup: Setup) -> bool:
        return setup.drafter is not None and self.drafter(setup.drafter).aim is Aim.PERFECT
