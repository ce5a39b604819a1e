"""The search gives each check a case in turn, and shrinks the failures with the requests that are left."""

import contextlib
from collections.abc import Callable
from typing import Any

import attrs

from phases.errors import InvalidInputError
from phases.probe.cases import STEPS, Case, draw_cases
from phases.probe.checks import CHECKS
from phases.probe.comparing import FaultError, NearTieError, UndecidedError
from phases.probe.engines import Engine, Function, Generate, Server
from phases.probe.replies import BrokenError, GoneError, SkippedError
from phases.probe.report import Finding, Report, Tally
from phases.probe.session import OutOfRequestsError, Session
from phases.probe.settings import Settings

_SHRINKING_REQUESTS = 30  # This many are kept back for each finding, up to a third of the run.
_PATIENCE = 8  # A check is dropped if this many cases are skipped, and none is judged.


def probe(
    engine: str | Generate,
    against: str | Generate | None = None,
    *,
    progress: Callable[[int], None] = lambda sent: None,
    **options: Any,
) -> Report:
    """Probe a server's URL or a function. `against` has no speculation; `options` are those of `Settings`."""
    if callable(engine):
        options.setdefault("concurrency", 1)  # A function may not be safe to call from threads.
    settings = Settings(**options)
    if unknown := {*settings.only, *settings.skip} - CHECKS.keys():
        raise InvalidInputError(f"there is no check named {min(unknown)!r}; they are {', '.join(CHECKS)}")
    names = [name for name in CHECKS if name in (settings.only or CHECKS) and name not in settings.skip]
    with contextlib.ExitStack() as stack:
        tested = _connect(stack, engine, "generate", "SPECPHASE_API_KEY", settings)
        plain = None
        if against is not None:
            plain = _connect(stack, against, "plain", "SPECPHASE_AGAINST_API_KEY", settings)
            if against is engine or plain.name == tested.name:
                raise InvalidInputError("an engine cannot be probed against itself")
        session = Session(tested, plain, settings, progress, settings.requests)
        search = _Search(session, {name: Tally() for name in names})
        with contextlib.suppress(OutOfRequestsError, GoneError):
            session.learn_features()
            search.explore()
        findings = search.shrunk_findings()
    return Report(
        engine=tested.name,
        against=plain.name if plain else None,
        model=tested.model,
        seed=settings.seed,
        requests=session.sent,
        checks=search.tallies,
        required=tuple(name for name in names if name in settings.only or (plain and name == "plain")),
        unsupported=tuple(f"{feature} ({reason})" for feature, reason in session.unsupported.items()),
        findings=findings,
    )


def assert_sound(engine: str | Generate, against: str | Generate | None = None, **options: Any) -> None:
    """Fail a test with the report, unless the probe checked something and found nothing."""
    __tracebackhide__ = True
    if not (report := probe(engine, against, **options)).ok:
        raise AssertionError(str(report))


def _connect(
    stack: contextlib.ExitStack, engine: str | Generate, name: str, key_variable: str, settings: Settings
) -> Engine:
    if callable(engine):
        return Function(engine, name)
    if not isinstance(engine, str):
        raise InvalidInputError(f"an engine is a URL or a function, not a {type(engine).__name__}")
    server = stack.enter_context(contextlib.closing(Server(engine, key_variable, settings.timeout)))
    server.choose_model(settings.model)
    return server


@attrs.define
class _Search:
    session: Session
    tallies: dict[str, Tally]
    _failures: dict[str, tuple[Case, Finding]] = attrs.field(factory=dict)
    _is_gone: bool = False

    def explore(self) -> None:
        session, cases = self.session, draw_cases(self.session.settings.seed)
        while names := [name for name in self.tallies if self._is_worth_a_case(name)]:
            sent = session.sent
            for name in names:
                self._count(name, next(cases))
                if self._is_gone:
                    return
                total = session.settings.requests
                session.limit = total - min(_SHRINKING_REQUESTS * len(self._failures), total // 3)
                session.time_share = 2 / 3 if self._failures else 1
            if session.sent == sent:
                return

    def _is_worth_a_case(self, name: str) -> bool:
        tally = self.tallies[name]
        return not tally.failed and (tally.passed + tally.near_ties > 0 or tally.skipped.total() < _PATIENCE)

    def _count(self, name: str, case: Case) -> None:
        tally = self.tallies[name]
        try:
            finding = self._run(name, case)
        except SkippedError as reason:
            tally.skipped[str(reason)] += 1
        except NearTieError:
            tally.near_ties += 1
        except UndecidedError:
            tally.undecided += 1
        else:
            tally.passed += finding is None
            if finding:
                tally.failed += 1
                self._failures[name] = case, finding

    def _run(self, name: str, case: Case) -> Finding | None:
        before, self.session.commands = self.session.commands, []
        try:
            CHECKS[name](self.session, case)
        except FaultError as fault:
            return Finding(name, fault.problem, fault.expected, fault.got, tuple(self.session.commands))
        except GoneError as error:
            self._is_gone = True
            commands = (*before, *self.session.commands)  # The case before may have brought it down.
            return Finding(name, "the engine stopped answering", "a reply", str(error), commands)
        except BrokenError as error:
            return Finding(name, "a request failed", "a reply", str(error), tuple(self.session.commands))
        return None

    def shrunk_findings(self) -> tuple[Finding, ...]:
        session = self.session
        for index, name in enumerate(self._failures):
            share = (session.settings.requests - session.sent) // (len(self._failures) - index)
            session.limit = session.sent + share
            session.time_share = 1 - (len(self._failures) - index - 1) / len(self._failures) / 3
            with contextlib.suppress(OutOfRequestsError):
                self._shrink(name)
        return tuple(finding for _, finding in self._failures.values())

    def _shrink(self, name: str) -> None:
        """A step that loses the failure is not tried again, since each try costs requests."""
        for step in STEPS:
            while not self._is_gone and (case := step(self._failures[name][0])) != self._failures[name][0]:
                try:
                    finding = self._run(name, case)
                except (SkippedError, NearTieError, UndecidedError):
                    break
                if finding is None or self._is_gone:
                    break
                self._failures[name] = case, finding
