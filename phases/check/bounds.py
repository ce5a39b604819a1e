"""Bounds say how far the checker looks."""

import functools
from collections.abc import Mapping

import attrs

from phases.errors import InvalidInputError
from phases.host.config import Config
from phases.host.params import SamplingParams
from phases.host.shapes import DraftShape, StaticTree
from phases.host.validation import whole_number
from phases.toy import EOS, VOCAB_SIZE, BlockDrafter, HeadDrafter, ModelDrafter, ToyDrafter, ToyModel

DRAFTERS: Mapping[str, ToyDrafter | None] = {
    "none": None,
    "lookup": ToyDrafter(),
    "model": ModelDrafter(),
    "head": HeadDrafter(),
    "block": BlockDrafter(),
}
# These limits lie far past what can be explored, and are small enough that the first steps cost little.
MAX_REQUESTS = MAX_RANKS = 8
MAX_SIZE = 256
WINDOW = 3  # A hybrid model's window. With pages of 2, it needs every page that the ledger keeps for it.


@attrs.frozen(kw_only=True)
class Bounds:
    requests: int = 2  # The ranks share these in any way. Each may be tiny: one token in and one out.
    ranks: int = 2
    shape: DraftShape = attrs.field(factory=lambda: StaticTree([[0], [1], [0, 0]]))
    prompt_tokens: int = 3
    max_tokens: int = 5
    chunk_tokens: int = 2
    pages: int = 5  # Each rank has this many.
    page_size: int = 2
    drafters: tuple[str, ...] = ("none", "lookup", "model", "head")
    overlap: tuple[bool, ...] = (False, True)
    mixed: bool = True  # Each drafter and overlap setting is checked again with mixed chunks.
    prefix_cache: bool = False  # Each drafter is checked again on one rank, with the cache and equal prompts.
    max_states: int = 1_000_000
    hybrid: bool = False  # With mixed chunks, and again with the cache, the model has a state and a window.
    tensor_parallel: bool = False  # Each drafter is checked again with a second rank that mirrors the first.

    def __attrs_post_init__(self) -> None:
        whole_number("requests", self.requests, 1, MAX_REQUESTS)
        whole_number("ranks", self.ranks, 1, MAX_RANKS)
        whole_number("max_states", self.max_states, 1)
        for name in ("prompt_tokens", "max_tokens", "chunk_tokens", "pages", "page_size"):
            whole_number(name, getattr(self, name), 1, MAX_SIZE)
        if self.prompt_tokens >= (room := self.pages * self.page_size):
            raise InvalidInputError(
                f"a prompt of {self.prompt_tokens} tokens leaves no room in a pool of {room}"
            )
        for drafter in self.drafters:
            if drafter not in DRAFTERS:
                raise InvalidInputError(f"a drafter is one of {', '.join(DRAFTERS)}, not {drafter!r:.40}")
        if not self.scenarios:
            raise InvalidInputError("there is nothing to check without a drafter and an overlap setting")

    @property
    def scenarios(self) -> list["Scenario"]:
        drafters = dict.fromkeys(self.drafters)
        scenarios = [Scenario(self, drafter, overlap) for drafter in drafters for overlap in self.overlap]
        mixes = self.mixed and self.requests > 1
        if mixes or self.hybrid:
            # Without the cache a hybrid model takes the same steps as any other, so one pass serves for both.
            scenarios += [attrs.evolve(scenario, mixed=mixes, hybrid=self.hybrid) for scenario in scenarios]
        if self.prefix_cache and scenarios:
            # What the cache may hold multiplies the states, so outputs are shorter and the pool smaller.
            pages = max(self.pages - 1, self.prompt_tokens // self.page_size + 1)
            tokens = min(self.max_tokens, 3)
            alone = attrs.evolve(self, ranks=1, max_tokens=tokens, pages=pages, prefix_cache=False)
            scenarios += (Scenario(alone, drafter, self.overlap[-1], True) for drafter in drafters)
            # Only the target and a model save states. A model's catch-up stops there, and needs a round more.
            for drafter, length in (("none", tokens), ("model", tokens + 1)):
                if self.hybrid and drafter in drafters:
                    own = attrs.evolve(alone, max_tokens=length)
                    scenarios.append(Scenario(own, drafter, self.overlap[-1], True, hybrid=True))
        if self.tensor_parallel and scenarios:
            # Orders that have yet to be sent multiply the states, so outputs are shorter here too.
            pair = attrs.evolve(self, ranks=1, max_tokens=min(self.max_tokens, 3), tensor_parallel=False)
            scenarios += (
                Scenario(pair, name, self.overlap[-1], mixed=mixes, mirrored=True) for name in drafters
            )
        return scenarios

    def __str__(self) -> str:
        return (
            f"{self.requests} request(s) of {self.prompt_tokens}+{self.max_tokens} or 1+1 tokens, "
            f"{self.ranks} rank(s), {self.shape!r}, "
            f"{self.pages} pages of {self.page_size}, chunks of {self.chunk_tokens}"
        )


@attrs.frozen
class Scenario:
    """A scenario is what is fixed before the first move."""

    bounds: Bounds
    drafter: str
    overlap: bool
    prefix_cache: bool = False
    mixed: bool = False
    hybrid: bool = False
    windowed: bool = True  # Without this, a hybrid model has only its state.
    mirrored: bool = False  # Each rank has a follower, as under tensor parallelism.

    @property
    def model(self) -> ToyModel:
        return ToyModel(
            ends=False, recurrent=self.hybrid, windows=(WINDOW,) * (self.hybrid and self.windowed)
        )

    @property
    def toy_drafter(self) -> ToyDrafter | None:
        drafter, model = DRAFTERS[self.drafter], self.model
        # A recurrent drafter never overlaps, so it would hide the states of one that does.
        recurrent = self.hybrid and (self.prefix_cache or not self.overlap)
        return drafter and attrs.evolve(drafter, recurrent=recurrent, windows=model.windows)

    @functools.cached_property
    def config(self) -> Config:
        bounds = self.bounds
        return Config(
            max_context=bounds.prompt_tokens + bounds.max_tokens,
            pages=bounds.pages,
            page_size=bounds.page_size,
            max_batch=bounds.requests,
            chunk_tokens=bounds.chunk_tokens,
            shape=bounds.shape,
            overlap=self.overlap,
            mixed=self.mixed,
            prefix_cache=self.prefix_cache,
            eos_token_ids={EOS},
            saved_states=2,
            # Drafts end at saves, and so short a reply has room for only one of the two.
            save_interval=bounds.page_size * (2 if self.drafter == "none" else MAX_SIZE),
            resume_margin=1,
        )

    def request(self, number: int, tiny: bool) -> tuple[list[int], SamplingParams]:
        """Without the cache prompts differ, so that one request's KV is of no use to another."""
        number = 0 if self.prefix_cache else number
        if tiny:
            return [1 + number], SamplingParams(max_tokens=1)
        prompt = [1 + (number + index) % (VOCAB_SIZE - 1) for index in range(self.bounds.prompt_tokens)]
        return prompt, SamplingParams(max_tokens=self.bounds.max_tokens)

    def __str__(self) -> str:
        extras = ", mixed" * self.mixed + ", cache" * self.prefix_cache + ", hybrid" * self.hybrid
        extras += ", mirrored" * self.mirrored
        return f"drafter {self.drafter}, overlap {'on' if self.overlap else 'off'}{extras}"
