"""A machine file is read into a `MachineSpec`. docs/machine-files.md describes the format."""

import graphlib
import os

import attrs

from phases.errors import InvalidInputError
from phases.machine.document import Document
from phases.machine.expressions import Expression, Fact, Guard, always
from phases.machine.parsing import is_name, parse, suggestion, words_in
from phases.machine.places import Key
from phases.machine.rows import Row, Trigger
from phases.machine.spec import MachineSpec

VERSION_KEY, VERSION = "specphase_table", 1
MAX_FACTS = 512
MAX_GUARDS = 2048
MAX_PHASES = 256
MAX_ROWS = 4096  # A row counts once for each phase in its `from`.
MAX_DEPTH = 150  # Guards are evaluated by recursion, through the named guards that they use.
_MAX_NAME = 100

_SETTINGS = (VERSION_KEY, "title", "initial", "final", "phases", "facts", "assume", "optional_events")
_FILE_KEYS = (*_SETTINGS, "first_row_wins", "guards", "assume_in", "rows")
_ROW_KEYS = ("from", "to", "on", "when")


def read_machine(path: str | os.PathLike[str]) -> MachineSpec:
    """Raise `InvalidInputError`, with the line, for a file that is not a machine. A wrong machine is read."""
    return _Reader(Document(path)).machine()


class _Reader:
    def __init__(self, document: Document) -> None:
        self._file = document
        self._names: dict[str, Expression] = {always.name: always}
        self._depths: dict[str, int] = {}

    def machine(self) -> MachineSpec:
        file = self._file
        if file.find((VERSION_KEY,)) is None:
            file.refuse((), f"a machine file starts with {VERSION_KEY} = {VERSION}")
        if (version := file.get((VERSION_KEY,), int)) != VERSION:
            file.refuse((VERSION_KEY,), f"this release reads {VERSION_KEY} = {VERSION}, not {version}")
        file.allow((), _FILE_KEYS)
        facts = file.texts(("facts",))
        self._limit(("facts",), len(facts), MAX_FACTS)
        for key, name in facts.items():
            self._define(key, name, Fact(name))
        guards = self._guards()
        rows, entries = self._rows()
        machine = MachineSpec(
            initial=self._label(("initial",)),
            rows=tuple(rows),
            facts=tuple(facts.values()),
            named_guards=guards,
            assume=self._expressions(("assume",)),
            assume_in={
                phase: self._expressions(("assume_in", phase)) for phase in file.get(("assume_in",), dict, {})
            },
            final=self._labels(("final",)),
            optional_events=self._labels(("optional_events",)),
            first_row_wins=file.get(("first_row_wins",), bool, False),
            title="" if file.find(("title",)) is None else self._label(("title",)),
            declared_phases=self._labels(("phases",)),
            places=attrs.evolve(file.places, entries=tuple(entries)),
        )
        self._limit(("phases",), len(machine.states), MAX_PHASES)
        self._check_references(machine)
        return machine

    def _guards(self) -> tuple[Guard, ...]:
        """Guards may be defined in any order, but are returned each after those that it uses."""
        names = self._file.get(("guards",), dict, {})
        self._limit(("guards",), len(names), MAX_GUARDS)
        self._refuse_strays(("guards",), [name for name, text in names.items() if not isinstance(text, str)])
        uses = {
            name: [word for word in words_in(self._file.get(("guards", name), str)) if word in names]
            for name in names
        }
        listed = {name: index for index, name in enumerate(names)}
        try:
            order = list(graphlib.TopologicalSorter(uses).static_order())
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            self._file.refuse(("guards", circle[0]), f"a guard uses itself: {' uses '.join(circle):.200}")
        if all(listed[used] < listed[name] for name in names for used in uses[name]):
            order = list(names)
        guards = []
        for name in order:
            guards.append(Guard(name, self._expression(("guards", name))))
            self._define(("guards", name), name, guards[-1])
            self._depths[name] = 1 + self._depth(guards[-1].definition)
        return tuple(guards)

    def _rows(self) -> tuple[list[Row], list[int]]:
        file, rows, entries = self._file, [], []
        for index in range(len(file.get(("rows",), list, []))):
            key = ("rows", index)
            self._refuse_strays(key, list(file.get(key, dict)))
            file.allow(key, _ROW_KEYS)
            if not (sources := self._labels((*key, "from"))):
                file.refuse((*key, "from"), "a row needs from, with a phase or a list of them")
            target = self._label((*key, "to"))
            event = self._label((*key, "on"), Trigger.STEP)
            guard = always if file.find((*key, "when")) is None else self._expression((*key, "when"))
            if event != Trigger.STEP and event.lower() == Trigger.STEP:
                file.refuse((*key, "on"), f"write the event {event} as step")
            rows += [Row(source, event, target, guard) for source in sources]
            entries += [index] * len(sources)
            self._limit(("rows",), len(rows), MAX_ROWS)
        if not rows:
            file.refuse(("rows",), "a machine needs at least one [[rows]]")
        return rows, entries

    def _check_references(self, machine: MachineSpec) -> None:
        """A misspelt name would otherwise switch an assumption or a check off without a word."""
        file = self._file
        ends = [end for row in machine.rows for end in (row.source, row.target)]
        phases = dict.fromkeys(machine.declared_phases or ends)
        named = file.texts(("initial",)) | file.texts(("final",))
        named |= {("assume_in", phase): phase for phase in machine.assume_in}
        for index in dict.fromkeys(machine.places.entries):
            named |= file.texts(("rows", index, "from")) | file.texts(("rows", index, "to"))
        self._refuse_strays(("assume_in",), [name for name in machine.assume_in if name not in phases])
        for key, phase in named.items():
            if phase not in phases:
                cause = "is not listed in phases" if machine.declared_phases else "is not a phase of any row"
                file.refuse(key, f"{phase!r:.40} {cause}{suggestion(phase, phases)}")
        events = {row.trigger for row in machine.rows}
        for key, event in file.texts(("optional_events",)).items():
            if event not in events:
                file.refuse(key, f"{event!r:.40} is not an event of any row{suggestion(event, events)}")

    def _refuse_strays(self, key: Key, names: list[str]) -> None:
        for name in names:
            if name in _FILE_KEYS:
                cause = "it must come before the first [header], or TOML counts it to that table"
                self._file.refuse((*key, name), f"{name} is in the wrong place: {cause}")

    def _define(self, key: Key, name: str, meaning: Expression) -> None:
        if not is_name(name) or len(name) > _MAX_NAME:
            rule = f"up to {_MAX_NAME} letters, digits and _, with no digit first, and not and, or or not"
            self._file.refuse(key, f"{name!r:.40} cannot name a fact or a guard; a name is {rule}")
        if name in self._names:
            self._file.refuse(key, f"{name} is defined already")
        self._names[name] = meaning

    def _expression(self, key: Key) -> Expression:
        text = self._file.get(key, str)
        try:
            expression = parse(text, self._names)
        except InvalidInputError as error:
            self._file.refuse(key, str(error))
        if self._depth(expression) > MAX_DEPTH:
            self._file.refuse(key, f"with the guards that it uses, this is nested more than {MAX_DEPTH} deep")
        return expression

    def _expressions(self, key: Key) -> tuple[Expression, ...]:
        return tuple(map(self._expression, self._file.texts(key)))

    def _depth(self, expression: Expression) -> int:
        if isinstance(expression, Guard):
            return self._depths.get(expression.name, 1)
        return 1 + max(map(self._depth, expression.operands), default=0)

    def _label(self, key: Key, default: str | None = None) -> str:
        """A machine, a phase or an event may have any name that shows plainly in a message."""
        text = self._file.get(key, str, default)
        if not (0 < len(text) <= _MAX_NAME and text.isprintable() and text == text.strip()):
            rule = f"1 to {_MAX_NAME} printable characters, with no space at either end"
            self._file.refuse(key, f"{text!r:.40} cannot be a name, which is {rule}")
        return text

    def _labels(self, key: Key) -> tuple[str, ...]:
        labels: dict[str, None] = {}
        for item in self._file.texts(key):
            if (label := self._label(item)) in labels:
                self._file.refuse(item, f"{label} is listed twice")
            labels[label] = None
        return tuple(labels)

    def _limit(self, key: Key, count: int, limit: int) -> None:
        if count > limit:
            self._file.refuse(key, f"a machine has at most {limit:,} {key[0]}")
