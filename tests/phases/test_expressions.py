import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phases import Fact, Facts, Guard, InvalidInputError, Row, Table, guards
from phases.machine.expressions import label
from phases.machine.parsing import parse

NAMES = {name: Fact(name) for name in ("running", "proposed", "own")}
EXPRESSIONS = st.recursive(
    st.sampled_from(list(NAMES.values())),
    lambda inner: (
        inner.map(lambda a: ~a)
        | st.builds(lambda a, b: a & b, inner, inner)
        | st.builds(lambda a, b: a | b, inner, inner)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(EXPRESSIONS)
def test_the_text_reads_back_and_means_what_python_takes_it_for(expression):
    assert parse(str(expression), NAMES) == expression
    for values in itertools.product((False, True), repeat=len(NAMES)):
        facts = Facts.of(frozenset(itertools.compress(NAMES, values)))
        assert expression(facts) is eval(str(expression), dict(zip(NAMES, values, strict=True)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("runing", "neither a fact nor a guard"),
        ("running and", "joins names"),
        ("running.real", "joins names"),
        ("print(running)", "joins names"),
        ("", "joins names"),
        ("not " * 200 + "running", "nested more than 32 deep"),
        ("running or " * 1000 + "own", "the limit is 10,000"),
        ("running # and own", "joins names"),
        ("(running", "joins names"),
        ("running own", "joins names"),
    ],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(InvalidInputError, match=message):
        parse(text, NAMES)


def test_labels():
    def by_hand(facts):
        return facts.running

    both = guards.running & ~(guards.proposed | guards.chunk_due)
    assert list(map(label, (both, Guard("both", both), by_hand))) == [
        "running and not (proposed or chunk_due)",
        "both",
        "by_hand",
    ]


def test_mistakes_in_writing_a_guard_are_named():
    with pytest.raises(TypeError, match="combine guards with"):
        _ = guards.running and guards.proposed
    with pytest.raises(InvalidInputError, match="asks for own"):
        Table("a", [Row("a", "step", "a", ~NAMES["own"])])
    with pytest.raises(InvalidInputError, match="running is a shipped fact"):
        Table("a", [], extra_facts={"running": bool})
