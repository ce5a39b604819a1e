from hypothesis import given, settings
from hypothesis import strategies as st

from phases.kv.ledger import Ledger
from phases.kv.pool import RESERVED_PAGE


def test_a_reservation_that_does_not_fit_changes_nothing():
    ledger = Ledger(3, 4)
    assert ledger.resize(0, 5)
    assert not ledger.resize(1, 5)
    assert (ledger.held, ledger.free) == ({0: (1, 2)}, [3])
    assert (ledger.max_slots(0), ledger.max_slots(1)) == (12, 4)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 20))))
def test_pages_partition_the_pool_and_keep_their_place_in_a_table(changes):
    ledger = Ledger(6, 3)
    for request, slots in changes:
        before, reach = ledger.pages(request), ledger.max_slots(request)
        assert ledger.resize(request, slots) == (slots <= reach)
        after = ledger.pages(request)
        assert 0 <= 3 * len(after) - slots < 3 if slots <= reach else after == before
        assert after[: len(before)] == before[: len(after)]
        pages = [*ledger.free, *(page for table in ledger.held.values() for page in table)]
        assert sorted(pages) == [page for page in range(7) if page != RESERVED_PAGE]
        assert all(ledger.held.values())
