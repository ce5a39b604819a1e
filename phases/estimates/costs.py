"""What forwards cost on this machine is learnt from the steps that have run."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import attrs

from phases.contract.buckets import Buckets
from phases.contract.lockstep import Load
from phases.machine.rows import Phase

FADE = 0.98  # All evidence fades by this factor with each forward of the target.
FORGOTTEN = 0.005  # A point with less evidence is dropped.
SETTLED = 3.0  # With this much evidence, a surprise says more about the machine than about the row count.
MOST_EVIDENCE = 8.0
STALL = 1.4  # A forward counts as at most this many times slower than expected.
PACE_WEIGHT = 0.4  # The pace takes this share of a surprise.
DRAFTER_SHARE = 0.1  # A drafter's forward is guessed to cost this share of the target's.
TRUST = 1.7  # Each forward's worth of evidence lets a cost exceed its guess by this factor.
NEAR = 0.45  # Points bear on each other while the logarithms of their rows differ by about this much.
USUAL_POWER, USUAL_WEIGHT = 0.7, 0.1  # Where neighbours say little, seconds grow with this power of the rows.


class Point(NamedTuple):
    rows: float
    seconds: float
    evidence: float = 1.0  # It counts the forwards that have measured this point, and fades.


Points = Sequence[Point]  # They are sorted by rows.


class CostCurve:
    """A curve gives a forward's seconds by rows. It is flat while memory is the limit, then proportional."""

    def __init__(self, points: Points, pace: float) -> None:
        # More rows never cost less, nor more for each row; a point that says otherwise was unlucky.
        self._counts = [point.rows for point in points]
        per_row = itertools.accumulate([pace * seconds / rows for rows, seconds, _ in points], min)
        self._seconds = _rising([rows * price for rows, price in zip(self._counts, per_row, strict=True)])

    def __call__(self, rows: float) -> float:
        """Between measurements it leans to the cheap side, so that promising row counts get tried."""
        counts, seconds = self._counts, self._seconds
        if not counts or not rows:
            return 0.0
        right = bisect.bisect_left(counts, rows)
        if right == 0:
            return seconds[0] * rows / counts[0]
        left = right - 1
        if right == len(counts):
            return seconds[left] + (rows - counts[left]) * _guess_a_row(counts[left], seconds[left])
        share = (rows - counts[left]) / (counts[right] - counts[left])
        straight = seconds[left] + share * (seconds[right] - seconds[left])
        return (straight + max(seconds[left], seconds[right] * rows / counts[right])) / 2

    def of_graph(self, rows: int) -> float:
        """Graphs are few, and the next may be twice as wide. One past all measurements is worth a try."""
        return self(min(rows, max(self._counts, default=0)))


@attrs.frozen
class DrafterKind:
    """A drafter's kind says when it spends its time. This default is a separate model's."""

    follows_target: bool = False  # It catches up after every round, whether or not the round had a draft.
    drafts_apart: bool = False  # Catching up yields no level, so its cost says nothing about a draft's.
    block_rows: int = 0  # All levels come from one forward, with this many rows for each request.


@attrs.frozen
class Costs:
    """Points hold seconds at a pace of 1, so that those measured at different times still compare."""

    target_points: Points = ()
    drafter_points: Points = ()  # There are none if the drafter runs no forwards.
    pace: float = 1.0  # Other programs slow every forward down, by this factor at the moment.
    # They are the forwards of a drafter that drafts apart, or else `DRAFT` steps that report no forward.
    draft_points: Points = ()
    kind: DrafterKind = DrafterKind()
    buckets: Buckets = attrs.field(factory=Buckets)  # The rows of a point include the filler of these.

    @functools.cached_property
    def target(self) -> CostCurve:
        return CostCurve(self.target_points, self.pace)

    @functools.cached_property
    def drafter(self) -> CostCurve:
        return CostCurve(self.drafter_points, self.pace)

    @functools.cached_property
    def draft(self) -> CostCurve:
        return CostCurve(self.draft_points, self.pace)

    def forward(self, curve: CostCurve, phase: str, load: Load) -> float:
        """A forward that fits a graph costs that graph's rows, however many of them are filler."""
        bucket = self.buckets.fit(phase, load)
        return curve.of_graph(bucket.rows) if bucket else curve(load.rows)

    def decode(self, batch: int) -> float:
        return self.forward(self.target, Phase.DECODE, Load(batch, batch, 1))

    def rows_of_blocks(self, depths: Sequence[int]) -> int:
        """Each depth counts as one more row, since it needs a row of logits."""
        return self.kind.block_rows * (self.buckets.batch_size(len(depths)) or len(depths)) + sum(depths)

    def level(self, rows: int) -> float:
        """Return the seconds that one more depth adds to a draft. A block has every depth already."""
        if self.kind.block_rows:
            return 0.0
        curve = self.draft if self.kind.drafts_apart else self.drafter
        return self.forward(curve, Phase.DRAFT, Load(rows, rows, 1))

    def drafting(self, depths: Sequence[int]) -> float:
        """Return the seconds of a `DRAFT` step, given the depth of each of its chains."""
        if self.kind.block_rows:
            return self.draft(self.rows_of_blocks(depths))
        ordered, first = sorted(depths), 1 if self.kind.drafts_apart else 2
        levels = range(first, max(depths, default=0) + 1)
        seconds = sum(self.level(len(depths) - bisect.bisect_left(ordered, depth)) for depth in levels)
        return max(seconds, self.draft(len(depths)))

    @functools.cached_property
    def hopeful(self) -> "Costs":
        """Believe a high cost only as far as repeated, recent forwards bear it out.

        The planner measures only what it chooses. A cost that is too low therefore corrects itself, but one
        that is too high would stand for ever.
        """
        target = _doubted(_smoothed(self.target_points), lambda rows: math.inf)
        curve = CostCurve(target, DRAFTER_SHARE)
        drafter, draft = (
            _doubted(_smoothed(points), lambda rows: curve(rows) or math.inf)
            for points in (self.drafter_points, self.draft_points)
        )
        return Costs(target, drafter, self.pace, draft, self.kind, self.buckets)

    def after(self, model: Literal["target", "drafter", "draft"], rows: float, seconds: float) -> "Costs":
        points = {"target": self.target_points, "drafter": self.drafter_points, "draft": self.draft_points}
        if model == "target":
            points = {name: _faded(own) for name, own in points.items()}
        # Work that is no forward, such as a lookup, says nothing about memory bandwidth.
        pace_weight = 0.0 if model == "draft" and not self.kind.drafts_apart else PACE_WEIGHT
        points[model], change = _measured(points[model], rows, seconds / self.pace, pace_weight)
        pace = self.pace * change
        return Costs(points["target"], points["drafter"], pace, points["draft"], self.kind, self.buckets)


def _smoothed(points: Points) -> Points:
    """Fit each point to its neighbours, or the planner would chase whichever row count was timed luckily.

    The fit is a weighted line through the logarithms. A point with a cheaper one above it may be a stall.
    """
    cheapest = _rising([point.seconds for point in points])
    logs = [
        (math.log(rows), math.log(min(seconds, STALL * least)), evidence)
        for (rows, seconds, evidence), least in zip(points, cheapest, strict=True)
    ]
    smoothed = []
    for index, (point, (centre, _, _)) in enumerate(zip(points, logs, strict=True)):
        total = sum_x = sum_y = sum_xx = sum_xy = 0.0
        for log_rows, y, evidence in logs[max(0, index - 3) : index + 4]:
            x = log_rows - centre
            weight = evidence * math.exp(-((x / NEAR) ** 2))
            total, sum_x, sum_y = total + weight, sum_x + weight * x, sum_y + weight * y
            sum_xx, sum_xy = sum_xx + weight * x * x, sum_xy + weight * x * y
        covariance, variance = sum_xy - sum_x * sum_y / total, sum_xx - sum_x * sum_x / total
        power = (covariance + USUAL_WEIGHT * USUAL_POWER) / (variance + USUAL_WEIGHT)
        smoothed.append(Point(point.rows, math.exp((sum_y - power * sum_x) / total), total))
    return smoothed


def _doubted(points: Points, guess: Callable[[float], float]) -> Points:
    """The first point is held against `guess`, and each later one against the point before it."""
    believed: list[Point] = []
    for (rows, _, evidence), seconds in zip(points, _rising([p.seconds for p in points]), strict=True):
        if believed:
            fewer, base, _ = believed[-1]
            most = base + (rows - fewer) * _guess_a_row(fewer, base) * TRUST**evidence
        else:
            most = guess(rows) * TRUST**evidence
        believed.append(Point(rows, min(seconds, most), evidence))
    return believed


def _guess_a_row(rows: float, seconds: float) -> float:
    """A second row is guessed to add a tenth to a forward, and one of many two thirds of the average."""
    return seconds / (1.5 * rows + 8.5)


def _rising(seconds: list[float]) -> list[float]:
    return list(itertools.accumulate(reversed(seconds), min))[::-1]


def _measured(points: Points, rows: float, seconds: float, pace_weight: float) -> tuple[Points, float]:
    """Return the points after one more forward, and the factor by which it shows the pace to have changed."""
    group, change = _group(rows), 1.0
    at = bisect.bisect_left(points, group, key=lambda point: _group(point.rows))
    if at == len(points) or _group(points[at].rows) != group:
        return [*points[:at], Point(rows, seconds), *points[at:]], change
    old = points[at]
    surprise, evidence = min(STALL, seconds / old.seconds), min(MOST_EVIDENCE, old.evidence + 1)
    weight = 1 / evidence
    if old.evidence >= SETTLED:
        change = surprise**pace_weight
    elif surprise < 1 / STALL:
        weight = 1.0  # The forwards before this one were stalled.
    new = Point(old.rows + weight * (rows - old.rows), old.seconds * (surprise / change) ** weight, evidence)
    return [*points[:at], new, *points[at + 1 :]], change


def _faded(points: Points) -> Points:
    return [Point(rows, seconds, old * FADE) for rows, seconds, old in points if old > FORGOTTEN]


def _group(rows: float) -> int:
    """Each count up to 16 has a point of its own; above that there are four to a doubling."""
    return round(rows) if rows <= 16 else round(4 * math.log2(rows))
