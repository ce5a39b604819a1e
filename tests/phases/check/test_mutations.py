"""Deleting or retargeting any one row of either table must fail the check.

Each mutant gets the narrowest part of the default bounds in which its row is taken. With
SPECPHASE_FULL_MUTATIONS=1 it gets the default bounds whole, which takes minutes.
"""

import functools
import os

import attrs
import pytest

from phases import LIFECYCLE, TABLE
from phases.check import Bounds, check_table

TABLES = {"table": TABLE, "lifecycle": LIFECYCLE}
FULL = os.environ.get("SPECPHASE_FULL_MUTATIONS") == "1"
NARROWEST_FIRST = [
    Bounds(requests=requests, ranks=ranks, drafters=(drafter,), overlap=(overlap,), mixed=mixed)
    for requests, ranks, overlap, mixed in (
        (1, 1, False, False),
        (1, 1, True, False),
        (2, 1, False, False),
        (2, 1, False, True),
        (2, 1, True, True),
        (2, 2, False, True),
        (2, 2, True, True),
    )
    for drafter in Bounds().drafters
]


@functools.cache
def untaken(bounds):
    """Also shows that the tables as shipped hold within these bounds."""
    report = check_table(bounds=bounds)
    assert report.counterexample is None, report
    return report.untaken


def mutants(table, row):
    index = table.rows.index(row)
    retargeted = ([attrs.evolve(row, target=state)] for state in table.states if state != row.target)
    for rows in ([], *retargeted):
        yield rows, attrs.evolve(table, rows=[*table.rows[:index], *rows, *table.rows[index + 1 :]])


@pytest.mark.parametrize(
    ("name", "row"), [(n, row) for n, table in TABLES.items() for row in table.rows], ids=str
)
@pytest.mark.drafts_nothing
@pytest.mark.slow
def test_deleting_or_retargeting_a_row_fails(name, row):
    bounds = Bounds() if FULL else next(bounds for bounds in NARROWEST_FIRST if row not in untaken(bounds))
    for replacement, mutant in mutants(TABLES[name], row):
        assert not check_table(**{name: mutant}, bounds=bounds, every_row=False).ok, replacement
