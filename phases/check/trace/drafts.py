"""A trace shows what was drafted, which no plan holds: it is read from behind the proposal's handle."""

from typing import Protocol, runtime_checkable

from phases.check.trace.schema import Record
from phases.host.shapes import ROOT
from phases.host.text import Decode, Vocabulary
from phases.plans import Plan, VerifyPlan


@runtime_checkable
class _Grid(Protocol):
    def tolist(self) -> list[list[int]]: ...


def drafted(plan: Plan, *, with_tokens: bool) -> Record:
    """Return the parents and token ids of a verify's nodes, as far as the executor lets them be read.

    A handle such as `executor.Drafts` does: its `tokens` and `parents` are [requests, nodes] tensors, with
    rows in the order of the proposal's counts, and no `parents` means chains.
    """
    if not isinstance(verify := plan.parts[0], VerifyPlan):
        return {}
    proposal, row_of = verify.proposal, {request: row for row, request in enumerate(verify.proposal.counts)}
    counts = verify.draft_lens + (0,) * (plan.batch - verify.batch)

    def by_entry(grid: list[list[int]]) -> list[list[int]]:
        return [grid[row_of[e.request]][:n] if n else [] for e, n in zip(plan.entries, counts, strict=True)]

    record: Record = {}
    tokens, parents = (getattr(proposal.handle, name, None) for name in ("tokens", "parents"))
    if proposal.parents:  # The host has these already.
        record["trees"] = [proposal.parents.get(entry.request, ()) for entry in plan.entries]
    elif isinstance(parents, _Grid):
        record["trees"] = by_entry(parents.tolist())
    elif isinstance(tokens, _Grid):
        record["trees"] = [list(range(ROOT, nodes - 1)) for nodes in counts]
    if with_tokens and isinstance(tokens, _Grid):
        record["drafted_ids"] = by_entry(tokens.tolist())
    return record


def token_text(record: Record, decode: Decode) -> dict[int, str]:
    """Spell each token id in a step by itself. Part of a character is spelt as its bytes, such as \\xe4."""
    ids = {t for field in ("inputs", "drafted_ids", "tokens") for own in record.get(field, ()) for t in own}
    if not isinstance(decode, Vocabulary):
        return {token: decode([token]) for token in sorted(ids)}
    text = {token: decode.token_bytes(token).decode(errors="backslashreplace") for token in sorted(ids)}
    if "" in text.values():
        text |= {token: spelling for spelling, token in decode.special_ids.items() if token in ids}
    return text
