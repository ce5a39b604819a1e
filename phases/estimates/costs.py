"""What forwards cost on this machine is learnt from the steps that have run."""

import bisect
import functools
import itertools
import math

import attrs

MEMORY = 256  # A row count that this many later forwards have not used is forgotten, and so tried again.


@attrs.frozen
class Point:
    rows: float
    seconds: float
    age: int = 0


@attrs.frozen
class CostCurve:
    """A curve gives a forward's seconds by rows. It is flat while memory is the limit, then proportional."""

    points: tuple[Point, ...] = ()  # They are sorted by rows.

    def after(self, rows: float, seconds: float) -> "CostCurve":
        kept = {_group(p.rows): Point(p.rows, p.seconds, p.age + 1) for p in self.points if p.age < MEMORY}
        if old := kept.get(_group(rows)):
            # Noise only ever adds time, so a faster forward is believed sooner than a slower one.
            weight = 0.4 if seconds < old.seconds else 0.2
            rows = old.rows + weight * (rows - old.rows)
            seconds = old.seconds + weight * (min(seconds, 1.5 * old.seconds) - old.seconds)
        kept[_group(rows)] = Point(rows, seconds)
        return CostCurve(tuple(kept[group] for group in sorted(kept)))

    def __call__(self, rows: float) -> float:
        """Between measurements it leans to the cheap side, so that promising row counts get tried."""
        counts, seconds = self._cleaned
        if not counts or not rows:
            return 0.0
        right = bisect.bisect_left(counts, rows)
        if right == 0:
            return seconds[0] * rows / counts[0]
        left = right - 1
        if right == len(counts):
            return seconds[left] * (1 + rows / counts[left]) / 2
        share = (rows - counts[left]) / (counts[right] - counts[left])
        straight = seconds[left] + share * (seconds[right] - seconds[left])
        return (straight + max(seconds[left], seconds[right] * rows / counts[right])) / 2

    @functools.cached_property
    def _cleaned(self) -> tuple[list[float], list[float]]:
        """More rows never cost less, nor more for each row; a point that says otherwise was unlucky."""
        counts = [point.rows for point in self.points]
        per_row = itertools.accumulate((point.seconds / point.rows for point in self.points), min)
        capped = [rows * price for rows, price in zip(counts, per_row, strict=True)]
        return counts, list(itertools.accumulate(reversed(capped), min))[::-1]


def _group(rows: float) -> int:
    """Each count up to 16 has a point of its own; above that there are four to a doubling."""
    return round(rows) if rows <= 16 else round(4 * math.log2(rows))


@attrs.frozen
class Costs:
    target: CostCurve = attrs.field(factory=CostCurve)
    drafter: CostCurve = attrs.field(factory=CostCurve)  # It stays empty if the drafter runs no forwards.
