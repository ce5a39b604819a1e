"""A user's drafter may give logits, and leave the drawing of tokens to the engine."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.batch import Batch
from executor.drafters import dynamic_tree, priced_tree, static_tree
from executor.drafters.base import Backlog, Drafter, Drafts
from executor.drafters.frontier import Frontier
from executor.sampling.sampler import Sampler
from phases import (
    Attention,
    DrafterCapabilities,
    DraftExtendPlan,
    DraftPlan,
    DynamicTree,
    Forward,
    InvalidInputError,
    Kernel,
    Phase,
)

# Each call of `logits` is reported as a forward of this kernel, so that the planner learns what it costs.
USERS_KERNEL = Kernel("user", frozenset({Phase.DRAFT}))


@attrs.frozen
class Node:
    """A node of a draft needs the logits of the token that follows it."""

    request: int
    committed: Sequence[int]  # They are the prompt and the output so far.
    drafted: tuple[int, ...] = ()  # They lead from there to this node. The root has none.

    @property
    def tokens(self) -> list[int]:
        return [*self.committed[:], *self.drafted]


class LogitsDrafter(Drafter, ABC):
    """Subclass this and write `logits`. The engine draws any shape from them, as the target would."""

    capabilities = DrafterCapabilities(supports_trees=True)

    @abstractmethod
    def logits(self, nodes: Sequence[Node]) -> Tensor:
        """Give raw logits as [nodes, vocabulary]. A draft asks once for each depth, with the roots first."""

    def propose(self, plan: DraftPlan) -> Drafts:
        raise InvalidInputError("a LogitsDrafter proposes only through an engine, which has the noise")


class Drawing(Drafter):
    """This drafter draws from a `LogitsDrafter` with the target's options and noise."""

    def __init__(self, source: LogitsDrafter, sampler: Sampler) -> None:
        self._source, self._sampler, self.name = source, sampler, source.name
        weighs = source.capabilities.supports_trees and not sampler.backend.is_asynchronous
        self.capabilities = attrs.evolve(source.capabilities, cuts_by_confidence=weighs)
        self._levels = functools.lru_cache(32)(functools.partial(static_tree.levels, backend=sampler.backend))

    def catch_up(self, plan: DraftExtendPlan, backlog: Backlog) -> Sequence[Forward]:
        return self._source.catch_up(plan, backlog)

    def release(self, request: int) -> None:
        self._source.release(request)

    def propose(self, plan: DraftPlan) -> Drafts:
        # The nodes take no KV here, so the scratch slots set them no limit.
        orders = (attrs.evolve(own, scratch=plan.shape.scratch_slots(own.nodes)) for own in plan.orders)
        plan = attrs.evolve(plan, orders=tuple(orders))
        nodes = [Node(entry.request, entry.tokens) for entry in plan.entries]  # They are the newest level's.

        def expand(
            _: Batch, tokens: Tensor, parents: Tensor | None, *unused: object
        ) -> tuple[Frontier, Forward]:
            assert parents is not None
            above = (nodes[row] for row in parents.tolist())
            pairs = zip(above, tokens.tolist(), strict=True)
            nodes[:] = [attrs.evolve(parent, drafted=(*parent.drafted, token)) for parent, token in pairs]
            return self._ask(nodes)

        roots, first = self._ask(nodes)
        if isinstance(plan.shape, DynamicTree):
            grow = priced_tree.grow if plan.orders[0].prices else dynamic_tree.grow
            drafts = grow(plan, plan.shape.top_k, roots, expand, self._sampler)
        else:
            levels = self._levels(plan.shape, tuple(entry.rows for entry in plan.entries))
            drafts = static_tree.grow(plan, levels, roots, expand, self._sampler)
        # No draft token counts as held, so `catch_up` gets every token that is committed.
        return attrs.evolve(drafts, cached=None, forwards=[first, *drafts.forwards])

    def _ask(self, nodes: Sequence[Node]) -> tuple[Frontier, Forward]:
        """The state that a node hands on to its children is its row."""
        logits, device = self._source.logits(tuple(nodes)), self._sampler.backend.device
        is_matrix = isinstance(logits, Tensor) and logits.dim() == 2 and logits.is_floating_point()
        if not is_matrix or len(logits) != len(nodes):
            got = (
                f"{logits.dtype} {tuple(logits.shape)}"
                if isinstance(logits, Tensor)
                else type(logits).__name__
            )
            raise InvalidInputError(f"logits must be a float tensor of [{len(nodes)}, vocabulary], not {got}")
        missing = self._sampler.vocab_size - logits.shape[1]  # Two vocabularies may be padded differently.
        logits = torch.nn.functional.pad(logits.to(device, torch.float32), (0, missing), value=-torch.inf)
        if not logits.amax(1).isfinite().all():
            raise InvalidInputError("each row of logits needs a finite value, and no NaN or +inf")
        ran = Attention((1,) * len(nodes), tuple(len(n.committed) + len(n.drafted) for n in nodes), ())
        rows = torch.arange(len(nodes), device=device)
        return Frontier(logits.contiguous(), rows), Forward(USERS_KERNEL.name, ran, ran)
