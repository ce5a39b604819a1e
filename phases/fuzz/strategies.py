"""These Hypothesis strategies keep all sizes small, so that pools fill and limits are met in a few steps."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import attrs
from hypothesis import strategies as st

from phases import toy
from phases.errors import InvalidInputError
from phases.fuzz.cases import DrafterKind, DrafterSetup, Setup, Submit
from phases.host.params import SamplingParams
from phases.host.shapes import Chain, DraftShape, StaticTree
from phases.host.text import Decode

__all__ = [
    "EXECUTOR_OPTIONS",
    "drafters",
    "hybrids",
    "prompts",
    "requests",
    "sampling_params",
    "setups",
    "shapes",
    "trees",
]

T = TypeVar("T")

# The executor sees to these options. The loop sees to the others, whatever the executor is.
EXECUTOR_OPTIONS = frozenset(
    {
        "temperature", "top_k", "top_p", "min_p", "min_tokens", "logit_bias", "logprobs",
        "repetition_penalty", "frequency_penalty", "presence_penalty",
    }
)  # fmt: skip


def _among(*values: T) -> st.SearchStrategy[T]:
    """The first is the simplest. Repeat a value to make it likelier."""
    return st.sampled_from(values)


def trees(max_nodes: int = 7) -> st.SearchStrategy[StaticTree]:
    def grow(choices: Sequence[int]) -> StaticTree:
        paths: list[tuple[int, ...]] = [()]
        for choice in choices:
            parent = paths[choice % len(paths)]
            paths.append((*parent, sum(path[:-1] == parent for path in paths[1:])))
        return StaticTree(paths[1:])

    return st.lists(st.integers(0, max_nodes), min_size=1, max_size=max_nodes).map(grow)


def shapes(max_nodes: int = 7) -> st.SearchStrategy[DraftShape]:
    return st.integers(1, max_nodes).map(Chain) | trees(max_nodes)


def drafters() -> st.SearchStrategy[DrafterSetup]:
    return st.builds(
        DrafterSetup,
        kind=_among(DrafterKind.STATELESS, DrafterKind.MODEL, DrafterKind.HEAD),
        aim=_among(toy.Aim.PERFECT, toy.Aim.PERFECT, toy.Aim.NOISY, *toy.Aim),
        supports_trees=_among(True, True, True, False),
        supports_overlap=_among(True, True, True, False),
        max_context=_among(None, None, None, None, 6, 11, 20),
        cuts_by_confidence=st.booleans(),
    )


def setups(max_ranks: int = 3) -> st.SearchStrategy[Setup]:
    @st.composite
    def build(draw: st.DrawFn) -> Setup:
        page_size = draw(_among(4, 1, 2, 3, 8))
        setup = Setup(
            ranks=draw(_among(1, *range(1, max_ranks + 1))),
            max_context=draw(_among(48, 48, 24, 13, 8)),
            pages=-(-draw(_among(128, 40, 24, 20, 16, 8)) // page_size),
            page_size=page_size,
            max_batch=draw(_among(4, 4, 3, 2, 1)),
            chunk_tokens=draw(_among(64, 8, 3, 2, 1)),
            tree=draw(shapes()).paths,
            dynamic=draw(_among(*[None] * 6, (2, 2, 4), (4, 3, 5))),
            timings=draw(_among(*[0] * 6, 1, 2)),
            schedule=draw(_among(*[()] * 6, ((1, 3), (2, 1)))),
            overlap=draw(st.booleans()),
            prefix_cache=draw(_among(False, False, True)),
            batch_sizes=draw(_among((), (1, 2, 4), (4,), (2,))),
            drafter=draw(drafters()) if draw(_among(False, *[True] * 5)) else None,
            page_order=draw(st.integers(0, 3)),
            mixed=draw(_among(False, False, True)),
            max_slowdown=draw(_among(None, None, 1.3, 3.7)),
            row_seconds=draw(_among(None, 0.013, 0.11)),
        )
        # Independent draws seldom give the planner room to draft, or the cache a crowd without room.
        focus = draw(_among(None, None, None, "planner", "cache"))
        if focus is None:
            return setup
        setup = attrs.evolve(setup, ranks=1, max_batch=4, drafter=setup.drafter or DrafterSetup())
        if focus == "cache":
            return attrs.evolve(setup, max_context=24, pages=14, page_size=2, prefix_cache=True)
        return attrs.evolve(
            setup,
            max_context=48,
            pages=-(-160 // page_size),
            chunk_tokens=64,
            dynamic=draw(_among(None, (6, 2, 12))),
            timings=1,
            max_slowdown=draw(_among(1.3, 1.3, 3.7, None)),
            row_seconds=draw(_among(0.013, 0.11)),
        )

    def followed(setup: Setup) -> Setup:
        """Followers matter most where the planner is on, since each has a clock of its own."""
        is_followed = max_ranks > 1 and setup.ranks == 1 and setup.timings and setup.page_order % 2
        return attrs.evolve(setup, followers=1) if is_followed else setup

    return build().map(_with_a_variant).map(followed)


def _with_a_variant(setup: Setup) -> Setup:
    """The seed of the page order also picks the drafter's variant, so that both shrink to the plainest."""
    if (drafter := setup.drafter) is None:
        return setup
    heads = DrafterKind.HEAD, DrafterKind.HEAD, DrafterKind.BLOCK, DrafterKind.ASSISTANT
    kind = heads[setup.page_order] if drafter.kind is DrafterKind.HEAD else drafter.kind
    is_free = setup.page_order > 0 and not setup.overlap
    return attrs.evolve(setup, drafter=attrs.evolve(drafter, kind=kind, drafts_for_free=is_free))


def hybrids(plain: st.SearchStrategy[Setup]) -> st.SearchStrategy[Setup]:
    """Give the target a recurrent state, windows or both, and maybe the drafter too."""
    windows = _among((), (), (3,), (1,), (6,), (2, 5))

    @st.composite
    def build(draw: st.DrawFn) -> Setup:
        setup, own = draw(plain), draw(windows)
        drafter = setup.drafter and attrs.evolve(
            setup.drafter, recurrent=draw(_among(True, True, False)), windows=draw(windows)
        )
        return attrs.evolve(
            setup,
            drafter=drafter,
            prefix_cache=setup.prefix_cache or draw(st.booleans()),
            recurrent=not own or draw(_among(True, True, False)),
            windows=own,
            saved_states=draw(_among(8, 32, 3, 2, 1, 0)),
            save_interval=draw(_among(4, 2, 7, 12)),
            resume_margin=draw(_among(1, 2, 5)),
            window_requests=draw(_among(None, 1, 2)),
        )

    return build()


def prompts(vocab_size: int = toy.VOCAB_SIZE, max_size: int = 12) -> st.SearchStrategy[tuple[int, ...]]:
    return st.lists(st.integers(0, vocab_size - 1), min_size=1, max_size=max_size).map(tuple)


def sampling_params(
    vocab_size: int = toy.VOCAB_SIZE, decode: Decode = toy.decode, without: Collection[str] = ()
) -> st.SearchStrategy[SamplingParams]:
    """Draw any mixture of options, with a seed where one is needed. Stop strings come from `decode`.

    The options named in `without` keep their defaults.
    """
    token = st.integers(0, vocab_size - 1)
    texts = st.lists(token, min_size=1, max_size=2).map(lambda ids: decode(ids).replace("\ufffd", "")[-3:])
    options: dict[str, st.SearchStrategy[Any]] = {
        "min_tokens": st.integers(1, 8),
        "top_k": st.integers(1, 4),
        "top_p": _among(0.9, 0.4),
        "min_p": _among(0.1, 0.5),
        "stop": st.lists(texts, min_size=1, max_size=2).map(lambda stops: [stop for stop in stops if stop]),
        "stop_token_ids": st.lists(token, min_size=1, max_size=min(2, max(1, vocab_size // 4))),
        "ignore_eos": st.just(True),
        "repetition_penalty": _among(2.0, 0.5),
        "frequency_penalty": _among(1.0, -0.25),
        "presence_penalty": _among(1.5, -0.5),
        "logit_bias": st.dictionaries(token, _among(1.5, -100.0, 100.0), min_size=1, max_size=2),
        "logprobs": st.integers(0, min(3, vocab_size)),
        "speculate": st.just(False),
        "cache_salt": _among("a", ""),
    }
    if unknown := sorted(set(without) - {"temperature", *options}):
        choices = ", ".join(["temperature", *options])
        raise InvalidInputError(f"{unknown[0]!r:.40} cannot be left out; the options are {choices}")
    names = st.lists(_among(*options, "stop", "logprobs", "ignore_eos"), max_size=5)
    temperatures = st.just(0.0) if "temperature" in without else _among(0.0, 0.0, 0.8, 2.0)

    @st.composite
    def build(draw: st.DrawFn) -> SamplingParams:
        chosen = {name: draw(options[name]) for name in draw(names) if name not in without}
        chosen["temperature"] = draw(temperatures)
        if chosen["temperature"]:
            chosen["seed"] = draw(_among(0, 1, 2, -2, 2**64 - 1))
        max_tokens = draw(_among(12, 1, 2, 4, 7, 12, 20, None))
        if max_tokens and "min_tokens" in chosen:
            chosen["min_tokens"] = min(chosen["min_tokens"], max_tokens)
        return SamplingParams(max_tokens=max_tokens, **chosen)

    return build()


def bursts(submits: st.SearchStrategy[Submit]) -> st.SearchStrategy[list[Submit]]:
    """Most requests end early, so now and then a burst is three alike that last longer."""

    def crowd(submit: Submit) -> list[Submit]:
        params = attrs.evolve(submit.params, max_tokens=20, stop=(), stop_token_ids=())
        return [Submit((*submit.prompt, *submit.prompt[:extra]), params) for extra in range(3)]

    lists = st.lists(submits, min_size=1, max_size=3)
    return st.builds(
        lambda burst, crowded: crowd(burst[0]) if crowded else burst, lists, _among(*[False] * 3, True)
    )


def requests(
    vocab_size: int = toy.VOCAB_SIZE, decode: Decode = toy.decode, without: Collection[str] = ()
) -> st.SearchStrategy[Submit]:
    # A few prompts are long enough for the row budget to cut them.
    repeated = st.builds(operator.mul, prompts(vocab_size), _among(1, 1, 1, 1, 1, 3))
    return st.builds(Submit, repeated, sampling_params(vocab_size, decode, without), _among(0, 0, 0, 1, 2))
