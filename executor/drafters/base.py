"""A drafter proposes tokens through this protocol. It can change the speed, and never the output."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import attrs
from torch import Tensor

from phases.contract.reports import Forward
from phases.plans import DraftExtendPlan, DraftPlan
from phases.protocol import DrafterCapabilities


@attrs.frozen(eq=False)
class Backlog:
    """A backlog holds the contents of a `DraftExtendPlan`'s rows, on the back end's device."""

    tokens: Tensor  # [rows]
    # [batch] has the row of each entry's newest real token. Under overlap, rows after it mean nothing.
    last_rows: Tensor
    features: Tensor | None = None  # [rows, feature_size] is given if the drafter needs target features.


@attrs.frozen(eq=False)
class Drafts:
    """A drafter returns a draft for each entry of a `DraftPlan`, as lists or int64 [batch, budget] tensors.

    Nodes past an entry's budget are dropped. A tensor is never read on the host: it gives each entry its
    `counts`, or else its whole budget. Values out of range are clamped, which only makes a guess wrong.
    """

    tokens: Sequence[Sequence[int]] | Tensor
    # Each node's parent is an earlier node, or -1 for the root. None stands for chains.
    parents: Sequence[Sequence[int]] | Tensor | None = None
    # The rest has a value for each entry; see `phases.Proposal`.
    counts: Sequence[int] | None = None
    cached: Sequence[int] | None = None
    expected: Sequence[float | None] | None = None
    sources: Sequence[str] | None = None
    forwards: Sequence[Forward] = ()
    free: Sequence[bool] | None = None  # It has a value for each entry too.


@runtime_checkable
class Drafter(Protocol):
    """Subclass this and write `propose`; the rest suits a drafter that proposes chains and keeps no state."""

    name: str = "custom"  # Statistics show this name.
    capabilities: DrafterCapabilities = DrafterCapabilities()

    def propose(self, plan: DraftPlan) -> Drafts:
        """Guess what follows each entry's `tokens`, in at most `rows` nodes."""
        ...

    def catch_up(self, plan: DraftExtendPlan, backlog: Backlog) -> Sequence[Forward]:
        """Take committed tokens, replacing whatever it held from each entry's `start` on."""
        return ()

    def release(self, request: int) -> None:
        """Forget a request, whether or not it was ever seen. After a preemption it comes back."""
        return
