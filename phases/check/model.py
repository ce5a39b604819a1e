"""The model checker checks the tables as graphs, and then the production loop in every interleaving."""

from collections import Counter
from collections.abc import Mapping

import attrs

from phases.check.bounds import Bounds
from phases.check.conversion import described, runnable
from phases.check.counterexample import Counterexample
from phases.check.properties import BrokenError, Property
from phases.check.rank import Setup
from phases.check.search import Search
from phases.check.space import Space
from phases.check.tables import WatchedMachine, flaws_in_lifecycle, flaws_in_phases
from phases.machine.rows import Phase, Row, Table, Trigger
from phases.machine.spec import MachineSpec
from phases.requests import LIFECYCLE
from phases.table import TABLE
from phases.toy.faults import hushed_failures
from phases.toy.situations import Situation, describe

_DEFAULT_BOUNDS = Bounds()


@attrs.frozen(kw_only=True)
class ModelReport:
    bounds: Bounds
    broken: tuple[BrokenError, ...]
    counterexample: Counterexample | None = None  # Flaws in a table as such have none.
    states: Mapping[str, int] = attrs.field(factory=dict)  # They are counted by scenario.
    moves: int = 0
    loop_steps: int = 0
    fact_sets: int = 0  # The guards were asked about this many pairs of a phase and facts.
    # Each table has its rows taken, and its rows in all.
    rows_taken: Mapping[str, tuple[int, int]] = attrs.field(factory=dict)
    untaken: tuple[Row, ...] = ()
    met: Mapping[Situation, int] = attrs.field(factory=dict)  # Only hybrid scenarios add to these counts.

    @property
    def ok(self) -> bool:
        return not self.broken

    def __str__(self) -> str:
        if self.counterexample:
            return f"{self.counterexample}\nFAILED after {sum(self.states.values()):,} states"
        lines = []
        if self.states:
            lines += [
                f"Bounds: {self.bounds}",
                *(f"  {scenario:<42}{count:>9,} states" for scenario, count in self.states.items()),
                f"Explored {sum(self.states.values()):,} states and {self.moves:,} moves, "
                f"with {self.loop_steps:,} steps of the loop",
                *(f"{name}: {taken} of {rows} rows taken" for name, (taken, rows) in self.rows_taken.items()),
                f"Exactly one guard holds in each of {self.fact_sets} reachable pairs of phase and facts",
                *([describe(self.met)] if self.met else []),
            ]
        return "\n".join((*lines, *map(str, self.broken), "OK" if self.ok else "FAILED"))


def check_table(
    table: Table | MachineSpec = TABLE,
    bounds: Bounds = _DEFAULT_BOUNDS,
    *,
    lifecycle: Table = LIFECYCLE,
    priority: bool = True,
    every_row: bool = True,
) -> ModelReport:
    """Without `priority`, phases may come in any order. Without `every_row`, rows may go untaken."""
    machine, table = described(table), runnable(table)
    if flaws := (*flaws_in_phases(table), *flaws_in_lifecycle(lifecycle)):
        return ModelReport(bounds=bounds, broken=flaws)

    phases, requests = WatchedMachine(table), WatchedMachine(lifecycle)
    possible = attrs.evolve(bounds, mixed=bounds.mixed and Phase.MIXED in table.states).scenarios
    # A stage of a table's own may plan more rows than a window's pool has room for.
    scenarios = (attrs.evolve(scenario, windowed=not table.stages) for scenario in possible)
    spaces = [Space(Setup(scenario, phases, requests, priority)) for scenario in scenarios]
    search = Search(spaces, bounds.max_states)
    with hushed_failures():
        counterexample = search.run()

    untaken = (*phases.untaken, *requests.untaken)
    broken = list(phases.flaws_in_assumptions(machine))
    if every_row:
        broken += (
            BrokenError(Property.REACHABLE, f"{row} is never taken within the bounds") for row in untaken
        )
    return ModelReport(
        bounds=bounds,
        broken=(counterexample.broken,) if counterexample else tuple(broken),
        counterexample=counterexample,
        states=Counter(str(world.space.setup.scenario) for world in search.worlds),
        moves=search.moves,
        loop_steps=sum(space.loop_steps for space in spaces),
        fact_sets=sum(trigger == Trigger.STEP for _, trigger, _ in phases.cases),
        untaken=untaken,
        met=sum((space.setup.met for space in spaces), Counter()),
        rows_taken={
            name: (len(machine.table.rows) - len(machine.untaken), len(machine.table.rows))
            for name, machine in (("Phase table", phases), ("Request lifecycle", requests))
        },
    )
