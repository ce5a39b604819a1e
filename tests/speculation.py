"""Output is the same without drafts, so a test that speculates would also pass with a broken drafter."""

import contextlib
from unittest import mock

from phases.stages import DrafterStage, Round, describe
from phases.toy import InjectedFaultError


@contextlib.contextmanager
def drafters_must_work(*, may_fail=False, may_draft_nothing=False):
    """Fail if a drafter raised, or if requests could have drafted and no round verified a single node."""
    failures, could_draft, drafted = [], False, False
    fail, begin = DrafterStage.fail, Round.begin

    def noting_fail(self, scheduler, plan, error):
        if not isinstance(error, InjectedFaultError):
            failures.append(describe(error))
        fail(self, scheduler, plan, error)

    def noting_begin(self, scheduler, plan):
        nonlocal could_draft, drafted
        if not drafted:
            # The planner may rightly choose not to draft.
            could_draft |= not scheduler.config.adapt and any(map(scheduler.draft_room, scheduler.running))
            drafted = plan.runtime_draft_len > 0
        begin(self, scheduler, plan)

    with (
        mock.patch.object(DrafterStage, "fail", noting_fail),
        mock.patch.object(Round, "begin", noting_begin),
    ):
        yield
    assert may_fail or not failures, f"a drafter failed: {failures[0]}"
    assert may_fail or may_draft_nothing or drafted or not could_draft, "nothing was drafted"
