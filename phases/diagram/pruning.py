"""The rows that the loop can take with one kind of drafter. Tests hold this against runs of the loop."""

import itertools
from collections.abc import Iterator

import attrs

from phases.guards import Facts
from phases.protocol import DrafterCapabilities
from phases.table import Phase, Table

_FLAGS = [field.name for field in attrs.fields(Facts) if field.type is bool]


def prune(table: Table, drafter: DrafterCapabilities | None, *, overlap: bool = False) -> Table:
    """Keep a row if its phase is reachable, and its guard holds for some facts that can arise there."""
    every = list(_all_facts(table))
    possible = {
        phase: [facts for facts in every if _can_arise(facts, phase, drafter, overlap)]
        for phase in table.states
    }
    rows = [row for row in table.rows if any(map(row.guard, possible[row.source]))]
    reached = {table.initial}
    while new := {row.target for row in rows if row.source in reached} - reached:
        reached |= new
    return attrs.evolve(table, rows=tuple(row for row in rows if row.source in reached))


def _all_facts(table: Table) -> Iterator[Facts]:
    names = list(table.extra_facts)
    for flags in itertools.product((False, True), repeat=len(_FLAGS)):
        for held in itertools.product((False, True), repeat=len(names)):
            extra = frozenset(itertools.compress(names, held))
            yield Facts(**dict(zip(_FLAGS, flags, strict=True)), extra=extra)


def _can_arise(facts: Facts, phase: str, drafter: DrafterCapabilities | None, overlap: bool) -> bool:
    if drafter is None:
        return not (facts.features_waiting or facts.speculating or facts.drafter_behind or facts.proposed)
    head = drafter.needs_target_features
    verify_in_flight = phase == Phase.VERIFY and overlap and drafter.supports_overlap
    if facts.features_waiting:
        return head or verify_in_flight
    if facts.drafter_behind:
        # Whatever a head has not seen counts as features waiting.
        return drafter.keeps_state and not head
    if facts.speculating and phase in (Phase.DECODE, Phase.VERIFY):
        # Every running request has just gained a token, which a drafter with state has yet to see.
        return not (drafter.keeps_state or head)
    return True
