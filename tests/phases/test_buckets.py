import pytest

from phases import Load, Phase, StaticTree
from phases.contract.buckets import Bucket, Buckets

BUCKETS = Buckets.covering([4, 2, 2], StaticTree([[0], [1], [2], [0, 0], [1, 0]]))


@pytest.mark.parametrize(
    ("phase", "rows", "bucket"),
    [
        (Phase.DECODE, [1], Bucket(2, 1)),
        (Phase.DECODE, [1, 1], Bucket(2, 1)),
        (Phase.DECODE, [1, 1, 1], Bucket(4, 1)),
        (Phase.DRAFT, [1], Bucket(2, 2)),
        (Phase.VERIFY, [1, 4], Bucket(2, 6)),
        (Phase.DRAFT_EXTEND, [3], Bucket(2, 3)),
        (Phase.DRAFT_EXTEND, [4], None),
        (Phase.DECODE, [1] * 5, None),
        (Phase.DECODE, [], None),
        (Phase.EXTEND, [1], None),
    ],
)
def test_the_smallest_bucket_that_fits(phase, rows, bucket):
    assert BUCKETS.fit(phase, Load.of(rows)) == bucket


def test_without_a_drafter_only_decode_is_padded():
    assert list(Buckets.covering([1], None).widths) == [Phase.DECODE]
