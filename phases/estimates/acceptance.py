"""Acceptance estimates how well drafts have been doing lately."""

import math

import attrs

FIRST_GUESS = 0.7  # A draft token is given this chance of acceptance before any has been tried.
PRIOR_TRIALS = 2.0
REQUEST_FADE = 0.95  # Evidence fades by this factor with each token, whether or not it was drafted.
ENGINE_FADE = 0.98  # The engine's evidence fades by this factor with each token of a round that drafted.
IDLE_FADE = 0.999  # It fades slowly otherwise, since a new try makes the drafter catch up first.


@attrs.frozen
class Acceptance:
    """Evidence fades, so a drafter that was given up on drifts back to being worth one more try."""

    hits: float = 0.0
    trials: float = 0.0

    def chance(self, prior: float = FIRST_GUESS, weight: float = PRIOR_TRIALS) -> float:
        """Return the chance that a draft token is accepted, given that its parent was."""
        return (self.hits + weight * prior) / (self.trials + weight)

    def after(self, accepted: int, depth: int, fade: float) -> "Acceptance":
        """Return the estimate after a round that offered a path of `depth`, which is 0 for plain decoding."""
        kept = fade ** (1 + accepted)
        return Acceptance(self.hits * kept + accepted, self.trials * kept + accepted + (accepted < depth))


# A request starts as if one draft token had been accepted, since its text may be unlike the last request's.
NEW_REQUEST = Acceptance(hits=1.0, trials=1.0)


def calibrated(calibration: float, expected: float, accepted: int) -> float:
    """Steer the factor on a drafter's probabilities, so that what it expects comes true on average."""
    return min(2.0, max(0.05, calibration * math.exp(0.1 * (accepted - expected) / (expected + 2))))
