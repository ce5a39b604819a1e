"""Pruning keeps the rows that the loop can take with one kind of drafter. Tests hold it to real runs."""

import itertools
from collections.abc import Iterator

import attrs

from phases.machine.facts import FACT_NAMES, Facts
from phases.machine.rows import Phase, Table
from phases.protocol import DrafterCapabilities


def prune(
    table: Table, drafter: DrafterCapabilities | None, *, overlap: bool = False, mixed: bool = False
) -> Table:
    """Keep a row if its phase is reachable, and its guard holds for some facts that can arise there."""
    fixed = {phase: _fixed_facts(phase, drafter, overlap, mixed) for phase in table.states}
    possible = {phase: list(_possible_facts(table, fixed[phase])) for phase in table.states}
    rows = [row for row in table.rows if any(map(row.guard, possible[row.source]))]
    reached = {table.initial}
    while new := {row.target for row in rows if row.source in reached} - reached:
        reached |= new
    return attrs.evolve(table, rows=tuple(row for row in rows if row.source in reached))


def _possible_facts(table: Table, fixed: dict[str, bool]) -> Iterator[Facts]:
    holding = frozenset(name for name, holds in fixed.items() if holds)
    free = [*FACT_NAMES - fixed.keys(), *table.extra_facts]
    for values in itertools.product((False, True), repeat=len(free)):
        facts = Facts.of(holding.union(itertools.compress(free, values)))
        # Only a failure keeps a verify from staying in flight, and that ends every running request.
        failed = "verify_in_flight" in free and not facts.verify_in_flight
        if facts.speculating != (facts.drafter_behind or facts.drafter_ready):
            continue
        if not (failed and (facts.running or facts.features_waiting)):
            yield facts


def _fixed_facts(
    phase: str, drafter: DrafterCapabilities | None, overlap: bool, mixed: bool
) -> dict[str, bool]:
    head = drafter is not None and drafter.needs_target_features
    has_backlog = drafter is not None and drafter.keeps_state and not head
    drafter_overlaps = drafter is not None and drafter.supports_overlap
    after_round = phase in (Phase.DECODE, Phase.VERIFY, Phase.MIXED)
    # Every running request has just gained a token. Where chunks are mixed, none ran before an `EXTEND`.
    all_picked = after_round or (mixed and phase == Phase.EXTEND)
    can_hold = {
        "chunk_ran": not after_round,
        "features_waiting": head,
        "features_needed": head,
        "drafter_behind": has_backlog,  # Whatever a head lacks counts as features waiting.
        "catch_up_ran": has_backlog and not after_round,
        "drafter_ready": drafter is not None and not (all_picked and (head or has_backlog)),
        "decode_in_flight": overlap and phase == Phase.DECODE,
        "verify_in_flight": overlap and drafter_overlaps and phase == Phase.VERIFY,
    }
    fixed = {name: False for name, can in can_hold.items() if not can}
    if has_backlog and phase == Phase.DRAFT_EXTEND and not (overlap and drafter_overlaps):
        fixed["catch_up_ran"] = True
    return fixed | {"can_mix": mixed, "can_overlap": overlap, "drafter_overlaps": drafter_overlaps}
