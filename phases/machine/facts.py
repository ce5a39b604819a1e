"""Facts are all that a guard may know. The loop derives them afresh before every step."""

import attrs


@attrs.frozen(cache_hash=True)
class Facts:
    """Among several ranks, a fact holds when it holds on any of them."""

    features_waiting: bool = False  # The last target forward left features that the drafter must take.
    prompt_admitted: bool = False  # A request has pages, and has not finished its prompt.
    chunk_ran: bool = False  # The last target forward was a prompt chunk alone.
    running: bool = False  # A request has finished its prompt.
    speculating: bool = False  # A running request is to draft in this round.
    drafter_behind: bool = False  # The drafter lacks some tokens of such a request.
    proposed: bool = False  # The drafter has proposed tokens for a request that is still running.
    extra: frozenset[str] = frozenset()  # These of the table's own `extra_facts` hold.

    drafter_ready: bool = False  # The drafter has all the tokens of a request that is to draft.
    catch_up_ran: bool = False  # The drafter has had its turn at a backlog in this round.
    can_mix: bool = False  # Mixed chunks are on, and the executor supports them.

    can_overlap: bool = False  # Overlap is on, and the executor supports it.
    drafter_overlaps: bool = False  # The drafter can take tokens that the host has not read.
    features_needed: bool = False  # The drafter takes the features of a running request.
    tokens_needed: bool = False  # A running request has a logits processor that must not run ahead.
    out_of_room: bool = False  # After one more token, a running request has no token or no page left.
    decode_in_flight: bool = False  # A decode is launched, and the host has not read its picks.
    verify_in_flight: bool = False  # A verify is launched, and the host has not read its picks.

    def __or__(self, other: "Facts") -> "Facts":
        return Facts.of(self.holding | other.holding)

    @classmethod
    def of(cls, holding: frozenset[str]) -> "Facts":
        """Make the facts in which exactly the named ones hold."""
        return cls(**dict.fromkeys(holding & FACT_NAMES, True), extra=holding - FACT_NAMES)

    @property
    def holding(self) -> frozenset[str]:
        return self.extra.union(name for name in FACT_NAMES if getattr(self, name))

    def __str__(self) -> str:
        return f"the facts [{', '.join(sorted(self.holding))}]"


FACT_NAMES = frozenset(attrs.fields_dict(Facts)) - {"extra"}
