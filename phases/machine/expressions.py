"""Guards are expressions over named facts, so that they can be printed and read back as well as asked."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import attrs

from phases.machine.facts import FACT_NAMES, Facts


@attrs.frozen
class Expression(ABC):
    """Combine expressions with `&`, `|` and `~`. They print with `and`, `or` and `not`."""

    @abstractmethod
    def __call__(self, facts: Facts) -> bool: ...

    @property
    def operands(self) -> tuple["Expression", ...]:
        return ()

    def __and__(self, other: "Expression") -> "Expression":
        return All((*_flattened(self, All), *_flattened(other, All)))

    def __or__(self, other: "Expression") -> "Expression":
        return AnyOf((*_flattened(self, AnyOf), *_flattened(other, AnyOf)))

    def __invert__(self) -> "Expression":
        return Not(self)

    def __bool__(self) -> bool:
        raise TypeError("combine guards with &, | and ~, or call one with the facts")


@attrs.frozen
class Fact(Expression):
    """A fact holds when the named field of `Facts`, or the named one of a table's `extra_facts`, does."""

    name: str

    def __call__(self, facts: Facts) -> bool:
        return bool(getattr(facts, self.name)) if self.name in FACT_NAMES else self.name in facts.extra

    def __str__(self) -> str:
        return self.name


@attrs.frozen(cache_hash=True)
class Guard(Expression):
    """A guard gives an expression a name, which diagrams and traces show in its place."""

    name: str
    definition: Expression = attrs.field(eq=False)
    # Guards are compared by this. To compare definitions would visit a shared guard once for each way to it.
    _digest: bytes = attrs.field(init=False, repr=False)
    # Few sets of facts ever arise, and the loop asks about them on every step.
    _answers: dict[Facts, bool] = attrs.field(factory=dict, init=False, eq=False, repr=False)

    @_digest.default
    def _digest_definition(self) -> bytes:
        def spelt(part: Expression) -> object:
            if isinstance(part, Guard):
                return part.name, part._digest
            return part if isinstance(part, Fact) else (type(part).__name__, *map(spelt, part.operands))

        return hashlib.sha256(repr(spelt(self.definition)).encode()).digest()

    def __call__(self, facts: Facts) -> bool:
        if (answer := self._answers.get(facts)) is None:
            answer = self._answers[facts] = self.definition(facts)
        return answer

    @property
    def operands(self) -> tuple[Expression, ...]:
        return (self.definition,)

    @property
    def __name__(self) -> str:
        """Code that labels rows can treat named guards and plain functions alike."""
        return self.name

    def __str__(self) -> str:
        return self.name


@attrs.frozen
class Not(Expression):
    operand: Expression

    def __call__(self, facts: Facts) -> bool:
        return not self.operand(facts)

    @property
    def operands(self) -> tuple[Expression, ...]:
        return (self.operand,)

    def __str__(self) -> str:
        return f"not {_bracketed(self.operand)}"


@attrs.frozen
class All(Expression):
    terms: tuple[Expression, ...]

    def __call__(self, facts: Facts) -> bool:
        return all(term(facts) for term in self.terms)

    @property
    def operands(self) -> tuple[Expression, ...]:
        return self.terms

    def __str__(self) -> str:
        return " and ".join(map(_bracketed, self.terms)) or "always"


@attrs.frozen
class AnyOf(Expression):
    terms: tuple[Expression, ...]

    def __call__(self, facts: Facts) -> bool:
        return any(term(facts) for term in self.terms)

    @property
    def operands(self) -> tuple[Expression, ...]:
        return self.terms

    def __str__(self) -> str:
        return " or ".join(map(_bracketed, self.terms))


always = Guard("always", All(()))


def label(guard: Callable[[Facts], bool]) -> str:
    """An expression is shown as its text, and a plain function by its name."""
    return str(guard) if isinstance(guard, Expression) else getattr(guard, "__name__", type(guard).__name__)


def parts_of(guards: Iterable[Callable[[Facts], bool]]) -> list[Expression]:
    """List all that the guards are made of, each part once and after its operands. Functions have no parts."""
    found: dict[Expression, None] = {}

    def visit(part: Expression) -> None:
        if part not in found:
            for operand in part.operands:
                visit(operand)
            found[part] = None

    for guard in guards:
        if isinstance(guard, Expression):
            visit(guard)
    return list(found)


def _flattened(expression: Expression, kind: type[All | AnyOf]) -> tuple[Expression, ...]:
    if not isinstance(expression, Expression):
        raise TypeError("a plain function cannot be part of an expression; make it one of the extra_facts")
    return expression.terms if isinstance(expression, kind) else (expression,)


def _bracketed(expression: Expression) -> str:
    return f"({expression})" if isinstance(expression, All | AnyOf) else str(expression)
