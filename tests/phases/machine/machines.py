"""Tests write small machine files, and draw random machines that are small enough to try case by case."""

import itertools
import json

from phases.check import read_machine
from phases.machine.expressions import Fact, Guard, always
from phases.machine.rows import Row
from phases.machine.spec import MachineSpec

FACTS = ("a", "b", "c", "running")
CASES = [frozenset(some) for size in range(len(FACTS) + 1) for some in itertools.combinations(FACTS, size)]


def written(tmp_path, *rows, top="", facts=("a", "b"), name="m.toml"):
    """Read a file that has `top` on line 4, and then a line for each row from line 6 on."""
    keys = ("from", "to", "when", "on")
    entries = (", ".join(f"{k} = {json.dumps(v)}" for k, v in zip(keys, row, strict=False)) for row in rows)
    head = f'specphase_table = 1\ninitial = "A"\nfacts = {json.dumps(facts)}\n{top}\nrows = [\n'
    (path := tmp_path / name).write_text(head + "".join(f"{{{entry}}},\n" for entry in entries) + "]\n")
    return read_machine(path)


def random_expression(random, names, depth=2):
    if depth == 0 or random.random() < 0.3:
        return random.choice(names)
    one, other = (random_expression(random, names, depth - 1) for _ in range(2))
    return random.choice([one & other, one | other, ~one, one & ~other])


def random_machine(random):
    names = list(map(Fact, FACTS))
    named = Guard("named", random_expression(random, names))
    names.append(named)
    rows = [
        Row(source, "step", random.choice("ABC"), random_expression(random, names) if index < 3 else always)
        for source in "ABC"
        for index in sorted(random.sample(range(4), random.randint(1, 4)))
    ]
    return MachineSpec(
        initial="A",
        rows=tuple(dict.fromkeys(rows)),
        facts=FACTS,
        named_guards=(named,),
        assume=tuple(random_expression(random, names) for _ in range(random.randint(0, 1))),
        assume_in={"B": (random_expression(random, names),)},
        first_row_wins=random.random() < 0.5,
    )


def allowed(machine, phase):
    return [case for case in CASES if not machine.broken_assumptions(phase, case)]
