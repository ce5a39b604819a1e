"""A Hypothesis state machine generates cases, and a seeded search runs it."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import attrs
import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from phases.fuzz import strategies
from phases.fuzz.cases import MAX_SIZE, Abort, Action, Advance, Case, Fail, Setup, Submit
from phases.fuzz.failures import FuzzFailureError
from phases.fuzz.files import to_text
from phases.fuzz.properties import policies_named
from phases.fuzz.simulation import Simulation, Tally
from phases.fuzz.targets import Target
from phases.host.validation import whole_number

_SETTINGS = hypothesis.settings(
    deadline=None, stateful_step_count=8, suppress_health_check=list(hypothesis.HealthCheck)
)
# Each Hypothesis run has this many examples. After its first few, a run mostly mutates earlier examples,
# which keeps their set-ups; short runs try many more.
_BATCH = 12


def machine_for(
    target: Target,
    setups: st.SearchStrategy[Setup] | None = None,
    tally: Tally | None = None,
    ranks: int | None = None,
    *,
    without: Collection[str] = (),
    skip: Collection[str] = (),
) -> type[RuleBasedStateMachine]:
    """Build a state machine over `target`. Its `TestCase` attribute is a test that pytest collects.

    With `ranks`, every set-up has that many. The first few stay crowded, and the others get the odd request.
    `without` and `skip` add to the target's own.
    """
    counts = tally or Tally(target.table)
    mostly_plain = strategies.setups(), strategies.setups(), strategies.hybrids(strategies.setups())
    starts = st.one_of(mostly_plain) if setups is None else setups
    requests = strategies.requests(target.vocab_size, target.decode, {*target.without, *without})
    if skip:
        starts = st.builds(attrs.evolve, starts, skip=st.just(policies_named(skip)))
    places = st.sampled_from(["launch", "wait", "pick", "launch", "wait", "pick", "interrupt"])
    faults = st.builds(Fail, places, st.sampled_from([0, 0, 1, 2]))
    if ranks is not None:
        anywhere = st.integers(0, whole_number("ranks", ranks, 1, MAX_SIZE) - 1)
        starts = st.builds(attrs.evolve, starts, ranks=st.just(ranks))
        requests |= st.builds(attrs.evolve, requests, rank=anywhere)
        faults |= st.builds(attrs.evolve, faults, rank=anywhere)
    bursts, pauses = strategies.bursts(requests), st.integers(0, 5)

    class LoopMachine(RuleBasedStateMachine):
        simulation: Simulation | None = None

        @initialize(setup=starts, burst=bursts, then=pauses)
        def start(self, setup: Setup, burst: list[Submit], then: int) -> None:
            self.simulation = Simulation(target, setup, counts)
            self.submit(burst, then)

        @rule(burst=bursts, then=pauses)
        def submit(self, burst: list[Submit], then: int) -> None:
            self._play(burst, then)

        @precondition(lambda self: self.simulation.busy)
        @rule(action=st.builds(Advance, st.integers(1, 8)))
        def advance(self, action: Advance) -> None:
            self._play([action], 0)

        @precondition(lambda self: self.simulation.busy)
        @rule(action=st.builds(Abort, st.integers(0, 3)) | faults, then=pauses)
        def disturb(self, action: Abort | Fail, then: int) -> None:
            self._play([action], then)

        def teardown(self) -> None:
            if self.simulation:
                with self._noting_the_case():
                    self.simulation.drain()

        def _play(self, actions: Sequence[Action], then: int) -> None:
            assert self.simulation is not None
            with self._noting_the_case():
                for action in actions:
                    self.simulation.apply(action)
                if then:
                    self.simulation.apply(Advance(then))

        @contextlib.contextmanager
        def _noting_the_case(self) -> Iterator[None]:
            try:
                yield
            except FuzzFailureError as failure:
                self.simulation = None  # Hypothesis tears down after a failure too.
                failure.add_note(f"The case, for `specphase fuzz --replay`:\n{to_text(failure.case)}")
                raise

    LoopMachine.TestCase.settings = _SETTINGS
    return LoopMachine


@attrs.frozen
class Findings:
    tally: Tally
    failure: FuzzFailureError | None  # It is as it was found; `shrink` makes it small.


class _Enough(KeyboardInterrupt):
    """Hypothesis takes any other exception for the result of an example."""


def search(
    target: Target,
    *,
    seed: int = 0,
    examples: int | None = 100,
    setups: st.SearchStrategy[Setup] | None = None,
    ranks: int | None = None,
    without: Collection[str] = (),
    skip: Collection[str] = (),
    stop: Callable[[Tally], bool] = lambda tally: False,
    passed: Callable[[Case], None] = lambda case: None,
) -> Findings:
    """Run examples until one fails, `examples` have run, or `stop`, which is asked before each, is true.

    `passed` is given each case that breaks nothing.
    """
    tally = Tally(target.table)
    settings = hypothesis.settings(
        _SETTINGS,
        max_examples=_BATCH,
        phases=[hypothesis.Phase.generate],
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
    )

    machine = machine_for(target, setups, tally, ranks, without=without, skip=skip)

    class Stoppable(machine):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            if tally.examples == examples or stop(tally):
                raise _Enough
            super().__init__()

        def teardown(self) -> None:
            super().teardown()
            if self.simulation:
                passed(self.simulation.case)

    try:
        for batch in itertools.count():
            run_state_machine_as_test(hypothesis.seed(f"{seed}/{batch}")(Stoppable), settings=settings)
    except FuzzFailureError as failure:
        return Findings(tally, failure)
    except _Enough:
        pass
    return Findings(tally, None)
