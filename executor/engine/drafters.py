"""The `draft` argument becomes a list of members, and those become one drafter."""

from collections.abc import Sequence
from typing import Any

from executor.backends.base import Model
from executor.drafters.base import Drafter
from executor.drafters.eagle import EagleDrafter
from executor.drafters.ensemble import Ensemble, check_members, keeps_state
from executor.drafters.lookup import LookupDrafter
from executor.drafters.model import ModelDrafter
from executor.models.checkpoint import Checkpoint
from executor.models.head import Head, HeadWeights
from executor.models.weights import WeightSource
from executor.sampling.sampler import Sampler
from phases import InvalidInputError

Member = Checkpoint | Head | Drafter  # The first two still need their weights loaded.
OneDraft = Member | str
Draft = OneDraft | Sequence[OneDraft] | None


def members_of(draft: Draft) -> list[Member]:
    if draft is None:
        return []
    members = [_member(one) for one in (draft if isinstance(draft, list | tuple) else [draft])]
    check_members([isinstance(member, Checkpoint | Head) or keeps_state(member) for member in members])
    return members


def build_drafter(
    members: Sequence[Member],
    loaded: tuple[Model[Any], WeightSource] | None,
    sampler: Sampler,
    windows: Sequence[int],
) -> Drafter | None:
    """At most one member has weights, and `loaded` is its model. Its `windows` have page groups."""

    def build(member: Member) -> Drafter:
        if not isinstance(member, Checkpoint | Head):
            return member
        assert loaded is not None
        model, weights = loaded
        if isinstance(weights, HeadWeights):
            return EagleDrafter(model, weights.token_ids, sampler, windows)
        return ModelDrafter(model, sampler, windows)

    drafters = list(map(build, members))
    return Ensemble(drafters, sampler.backend) if len(drafters) > 1 else next(iter(drafters), None)


def _member(draft: object) -> Member:
    if isinstance(draft, Checkpoint | Head):
        return draft
    if draft == "lookup":
        return LookupDrafter()
    if not isinstance(draft, Drafter):
        raise InvalidInputError(
            f"draft must be a model, 'lookup', a Drafter, a list of those or None, not {draft!r:.60}"
        )
    if draft.capabilities.needs_target_features:
        raise InvalidInputError("the drafter needs target features, which only an EAGLE-3 head is given")
    return draft
