"""A `MachineSpec` is written as a machine file that reads back equal."""

import itertools
import json
import re
from collections.abc import Iterable

from phases.errors import InvalidInputError
from phases.machine.expressions import Expression, always, label
from phases.machine.parsing import is_name
from phases.machine.reader import VERSION, VERSION_KEY
from phases.machine.rows import Trigger
from phases.machine.spec import MachineSpec

_WIDTH = 110


def to_toml(machine: MachineSpec) -> str:
    _check_writable(machine)
    lists = {
        "final": machine.final,
        "phases": machine.declared_phases,
        "facts": machine.facts,
        "assume": machine.assume,
        "optional_events": machine.optional_events,
    }
    lines = [f"{VERSION_KEY} = {VERSION}"]
    lines += [f"title = {_quoted(machine.title)}"] if machine.title else []
    lines += [f"initial = {_quoted(machine.initial)}"]
    lines += (_list(key, items) for key, items in lists.items() if items)
    lines += ["first_row_wins = true"] if machine.first_row_wins else []
    if machine.named_guards:
        lines += [
            "",
            "[guards]",
            *(f"{_key(g.name)} = {_quoted(g.definition)}" for g in machine.named_guards),
        ]
    if machine.assume_in:
        lines += ["", "[assume_in]", *(_list(phase, items) for phase, items in machine.assume_in.items())]
    # Only neighbours share an entry, so that the rows keep their order.
    for (event, target, guard), rows in itertools.groupby(
        machine.rows, lambda r: (r.trigger, r.target, r.guard)
    ):
        sources = [row.source for row in rows]
        if len(set(sources)) < len(sources):
            raise InvalidInputError(f"a row to {target} is in the table twice")
        lines += ["", "[[rows]]", _list("from", sources) if sources[1:] else f"from = {_quoted(sources[0])}"]
        lines += [f"on = {_quoted(event)}"] if event != Trigger.STEP else []
        lines += [f"to = {_quoted(target)}"]
        lines += [f"when = {_quoted(guard)}"] if guard is not always else []
    return "\n".join(lines) + "\n"


def _check_writable(machine: MachineSpec) -> None:
    """Python allows guards that a file cannot hold, or in which a name would come to mean something else."""
    for row in machine.rows:
        if not isinstance(row.guard, Expression):
            raise InvalidInputError(
                f"the guard {label(row.guard)} is a function; a file holds only expressions"
            )
    taken = {always.name}
    for name in (*machine.facts, *(guard.name for guard in machine.named_guards)):
        if name in taken or not is_name(name):
            cause = "it has two meanings" if name in taken else "it is no word of letters, digits and _"
            raise InvalidInputError(f"a file cannot hold the name {name!r:.40}: {cause}")
        taken.add(name)


def _quoted(value: object) -> str:
    """TOML's escapes are JSON's, but it also forbids a bare DEL."""
    return json.dumps(str(value), ensure_ascii=False).replace("\x7f", "\\u007f")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _quoted(name)


def _list(key: str, values: Iterable[object]) -> str:
    items = list(map(_quoted, values))
    line = f"{_key(key)} = [{', '.join(items)}]"
    return (
        line if len(line) <= _WIDTH else "\n".join((f"{_key(key)} = [", *(f"    {i}," for i in items), "]"))
    )
