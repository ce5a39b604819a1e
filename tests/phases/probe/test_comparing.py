import attrs
import pytest

from phases.probe.comparing import FaultError, NearTieError, UndecidedError, require_same
from phases.probe.replies import Reply, Token

SURE = Token(" a", -0.1, ((" a", -0.1), (" b", -3.0)))
CLOSE = Token(" the", -1.0, ((" the", -1.0), (" then", -1.1), (" one", -1.2), (" no", -3.0), (" far", -4.0)))
EXPECTED = Reply(" a the a", "length", (SURE, CLOSE, SURE), completion_tokens=3)


@pytest.mark.parametrize(
    ("text", "penalty", "outcome"),
    [
        (" a one b", 0, NearTieError),
        (" a then b", 0, NearTieError),  # The texts part only after the token that was tied.
        (" a no a", 0, FaultError),
        (" a unlisted a", 0, FaultError),
        (" b the a", 0, FaultError),  # A later tie excuses nothing.
        (" a the b", 0, FaultError),  # Nor does an earlier one.
        (" a no a", 2, NearTieError),
        (" a far a", 2, FaultError),
    ],
)
def test_only_a_tie_where_the_replies_part_is_excused(text, penalty, outcome):
    with pytest.raises(outcome):
        require_same(EXPECTED, Reply(text, "length"), "it", 0.5, penalty)


def test_without_logprobs_a_difference_is_undecided_unless_none_is_allowed():
    bare = attrs.evolve(EXPECTED, tokens=None)
    with pytest.raises(UndecidedError):
        require_same(bare, Reply(" a one"), "it", 0.5)
    with pytest.raises(FaultError):
        require_same(bare, Reply(" a one"), "it", 0)
    with pytest.raises(FaultError, match="finish_reason"):
        require_same(bare, attrs.evolve(bare, finish_reason="stop"), "it", 0.5)


def test_equal_tokens_need_equal_logprobs():
    other = attrs.evolve(EXPECTED, tokens=(SURE, attrs.evolve(CLOSE, logprob=-1.3), SURE))
    require_same(EXPECTED, other, "it", 0.5)
    with pytest.raises(FaultError, match="another logprob for token 1"):
        require_same(EXPECTED, other, "it", 0.2)
