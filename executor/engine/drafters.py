"""The `draft` argument becomes a list of members, and those become one drafter."""

from collections.abc import Callable, Sequence
from typing import Any

from executor.backends.base import Model
from executor.drafters.assistant import AssistantDrafter
from executor.drafters.base import Drafter
from executor.drafters.block import BlockDrafter
from executor.drafters.ensemble import Ensemble, check_members, keeps_state
from executor.drafters.head import HeadDrafter
from executor.drafters.logits import Drawing, LogitsDrafter
from executor.drafters.lookup import LookupDrafter
from executor.drafters.model import ModelDrafter
from executor.drafters.prediction import PredictionDrafter
from executor.models.checkpoint import Checkpoint
from executor.models.head import Head, HeadWeights, MtpHead
from executor.models.heads.assistant import AssistantConfig
from executor.models.heads.base import HeadConfig
from executor.models.heads.block import BlockConfig
from executor.models.heads.eagle import EagleConfig
from executor.models.self_draft import PREFIX, SelfDraft
from executor.models.weights import WeightSource
from executor.sampling.sampler import Sampler
from phases import InvalidInputError

Unloaded = Checkpoint | Head | MtpHead | SelfDraft  # These still need their weights loaded.
Member = Unloaded | Drafter
OneDraft = Member | str
Draft = OneDraft | Sequence[OneDraft] | None

KEYWORDS = ("auto", "lookup", "mtp")  # Any other string, bar "self:" and "lookup:", names a model.

# Each kind of head has this drafter. It takes the model, its weights, the sampler and the grouped windows.
_DRAFTERS: dict[type[HeadConfig], Callable[[Model[Any], HeadWeights, Sampler, Sequence[int]], Drafter]] = {
    AssistantConfig: lambda model, weights, sampler, _: AssistantDrafter(model, weights, sampler),
    BlockConfig: BlockDrafter,
    EagleConfig: lambda model, weights, sampler, windows: HeadDrafter(
        "eagle3", model, sampler, windows, weights.token_ids
    ),
}


def members_of(draft: Draft) -> list[Member]:
    if draft is None:
        return []
    members = [_member(one) for one in (draft if isinstance(draft, list | tuple) else [draft])]
    check_members([isinstance(member, Unloaded) or keeps_state(member) for member in members])
    return members


def build_drafter(
    members: Sequence[Member],
    loaded: tuple[Model[Any], WeightSource] | None,
    sampler: Sampler,
    windows: Sequence[int],
) -> Drafter | None:
    """At most one member has weights, and `loaded` is its model. Its `windows` have page groups."""

    def build(member: Member) -> Drafter:
        if not isinstance(member, Unloaded):
            return Drawing(member, sampler) if isinstance(member, LogitsDrafter) else member
        assert loaded is not None
        model, weights = loaded
        if isinstance(weights, HeadWeights):
            return _DRAFTERS[type(weights.config)](model, weights, sampler, windows)
        if isinstance(member, MtpHead):
            return HeadDrafter("mtp", model, sampler, windows)
        drafter = ModelDrafter(model, sampler, windows)
        drafter.name = "self" if isinstance(member, SelfDraft) else drafter.name
        return drafter

    drafters = list(map(build, members))
    # Even alone, these two need the ensemble to judge their drafts and to cut them by the planner's prices.
    if len(drafters) > 1 or any(isinstance(one, LookupDrafter | PredictionDrafter) for one in drafters):
        return Ensemble(drafters, sampler.backend)
    return next(iter(drafters), None)


def _member(draft: object) -> Member:
    if isinstance(draft, Unloaded):
        return draft
    if draft == "lookup":
        return LookupDrafter()
    if draft == "mtp":
        return MtpHead()
    if isinstance(draft, str) and draft.startswith(PREFIX):
        return SelfDraft.parse(draft)
    if not isinstance(draft, Drafter):
        raise InvalidInputError(
            f"draft must be a model, 'lookup', 'mtp', a Drafter, a list of those or None, not {draft!r:.60}"
        )
    if draft.capabilities.needs_target_features and not draft.capabilities.feature_layers:
        raise InvalidInputError("the drafter needs target features, so it must name its feature_layers")
    return draft
