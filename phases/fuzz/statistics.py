"""A result's statistics are worked out again from the steps and the clock that the fuzzer has watched."""

import attrs

from phases.host.results import DrafterStats, Stats

Interval = tuple[float, float]  # The clock showed these times before and after something happened.


@attrs.define
class History:
    runs: list[int] = attrs.field(factory=list)  # Each commit took this many drafted tokens.
    # Each commit of a draft has the drafter's name, the nodes and the tokens taken.
    drafts: list[tuple[str, int, int]] = attrs.field(factory=list)
    cached_tokens: int = 0
    preemptions: int = 0
    drafter_failed: bool = False
    admitted: Interval | None = None
    first_commit: Interval | None = None
    ended: Interval | None = None

    def expected(self, reported: Stats) -> Stats:
        """A reported duration stands if the clock allows it."""
        assert self.ended is not None
        admitted, first = self.admitted or self.ended, self.first_commit or self.ended
        by_drafter = {}
        for name in {name for name, _, _ in self.drafts}:
            _, nodes, taken = zip(*(draft for draft in self.drafts if draft[0] == name), strict=True)
            by_drafter[name] = DrafterStats(len(nodes), sum(nodes), sum(taken))
        depths = [depth for run in self.runs for depth in range(run)]
        return Stats(
            drafted=sum(each.drafted for each in by_drafter.values()),
            accepted=len(depths),
            target_passes=len(self.runs),
            prefill_seconds=_between(admitted, first, reported.prefill_seconds),
            decode_seconds=_between(first, self.ended, reported.decode_seconds),
            drafter_prefill_seconds=min(
                max(reported.drafter_prefill_seconds, 0.0), self.ended[1] - admitted[0]
            ),
            drafts=len(self.drafts),
            accepted_by_depth=tuple(depths.count(depth) for depth in sorted(set(depths))),
            by_drafter=by_drafter,
            cached_tokens=self.cached_tokens,
            preemptions=self.preemptions,
            drafter_failures=int(self.drafter_failed),
        )


def _between(start: Interval, end: Interval, seconds: float) -> float:
    return min(max(seconds, end[0] - start[1], 0.0), end[1] - start[0])
