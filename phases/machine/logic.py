"""A SAT solver answers questions about guards, since a machine with 30 facts has too many cases to try."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from pysat.solvers import Minisat22

from phases.errors import InvalidInputError
from phases.machine.expressions import All, AnyOf, Fact, Guard, Not, label
from phases.machine.facts import Facts

MAX_CONFLICTS = 500_000  # This bounds the search over all questions. Real machines need next to none.

Condition = int  # It is a literal of the solver, so `-condition` is its negation.
Witness = Mapping[str, bool]  # These facts are enough. Those that it leaves out may all be false.


def spelt(witness: Witness) -> str:
    terms = (name if holds else f"not {name}" for name, holds in witness.items())
    return f"when {' and '.join(terms)}" if witness else "whatever the facts"


class Logic:
    """Facts are told apart by name, so the guards of two machines can be compared."""

    def __init__(self, facts: Iterable[str] = ()) -> None:
        self._solver = Minisat22()
        self._variables = 0
        self._facts: dict[str, Condition] = {}
        self._gates: dict[frozenset[Condition], Condition] = {}
        self._guards: dict[object, Condition] = {}
        self._answers: dict[tuple[Condition, ...], bool] = {}
        for name in facts:  # Witnesses name facts in this order.
            self.of(Fact(name))

    def of(self, guard: Callable[[Facts], bool]) -> Condition:
        """A plain function cannot be looked into, so it counts as a fact of its own."""
        if guard not in self._guards:
            match guard:
                case Guard():
                    condition = self.of(guard.definition)
                case Not():
                    condition = -self.of(guard.operand)
                case All():
                    condition = self.all_of([self.of(term) for term in guard.terms])
                case AnyOf():
                    condition = self.any_of([self.of(term) for term in guard.terms])
                case _:
                    condition = self._facts.setdefault(label(guard), self._new())
            self._guards[guard] = condition
        return self._guards[guard]

    def all_of(self, conditions: Iterable[Condition]) -> Condition:
        terms = frozenset(conditions)
        if len(terms) == 1:
            return min(terms)
        if terms not in self._gates:
            gate = self._gates[terms] = self._new()
            self._solver.append_formula([[gate, *(-term for term in terms)], *([-gate, t] for t in terms)])
        return self._gates[terms]

    def any_of(self, conditions: Iterable[Condition]) -> Condition:
        return -self.all_of(-condition for condition in conditions)

    def possible(self, *conditions: Condition) -> bool:
        if conditions not in self._answers:
            self._answers[conditions] = self._solve(conditions)
        return self._answers[conditions]

    def witness(self, condition: Condition, assumed: Condition) -> Witness:
        """Find few facts that make a possible condition hold, wherever the assumption does."""
        chosen: list[Condition] = []
        self._solve([assumed, condition])
        model = set(self._solver.get_model())
        for fact in self._facts.values():
            if fact in model and self._solve([assumed, condition, *chosen, -fact]):
                model = set(self._solver.get_model())
            chosen.append(fact if fact in model else -fact)
        true = [fact for fact in chosen if fact > 0]
        false = self.obstacles([assumed, -condition, *true], [fact for fact in chosen if fact < 0])
        return {name: fact in true for name, fact in self._facts.items() if fact in true or -fact in false}

    def first_holding(self, witness: Witness, conditions: Sequence[Condition]) -> int:
        """Return the index of the first condition that holds with exactly the witness's true facts."""
        self._solve([fact if witness.get(name) else -fact for name, fact in self._facts.items()])
        model = set(self._solver.get_model())
        return next(index for index, condition in enumerate(conditions) if condition in model)

    def obstacles(self, given: Sequence[Condition], others: Sequence[Condition]) -> list[Condition]:
        """Of `others`, which together make `given` impossible, keep only those that are needed for it."""
        self._solve([*given, *others])
        core = set(self._solver.get_core() or ())
        needed = [other for other in dict.fromkeys(others) if other in core]
        for other in needed[::-1]:
            rest = [kept for kept in needed if kept != other]
            if not self._solve([*given, *rest]):
                needed = rest
        return needed

    def _new(self) -> Condition:
        self._variables += 1
        self._solver.add_clause([self._variables, -self._variables])  # A model then has a value for it.
        return self._variables

    def _solve(self, conditions: Sequence[Condition]) -> bool:
        self._solver.conf_budget(max(1, MAX_CONFLICTS - self._solver.accum_stats()["conflicts"]))
        if (answer := self._solver.solve_limited(list(conditions))) is None:
            raise InvalidInputError(f"the guards are too hard to decide within {MAX_CONFLICTS:,} conflicts")
        return bool(answer)
