"""Tensor parallelism turns a model's description into one rank's.

A branch is a product, some operations that treat each head or column by itself, and a second product. A rank
takes an equal run of the second product's inputs, and works backwards to the outputs of the first that they
need. So no family has to say how its heads are laid out. What lies outside the branches is copied.
"""

import itertools
from collections.abc import Iterator, Sequence

import attrs

from executor.models import operations as op
from executor.models.description import Description, Precision
from executor.models.shares import runs_of, share_of
from executor.models.weights import Weight
from phases.errors import InvalidInputError

Columns = list[int]  # A rank has these of the whole model's columns, in this order.

_DIVIDED = op.Attend | op.Recurrence | op.SiluGate | op.GeluGate


def divided(description: Description, rank: int, ranks: int, *, splits_sums: bool) -> Description:
    """Without `splits_sums` only outputs are divided, so each is computed just as in one process."""
    # Quantised inputs come in blocks, which a cut would have to respect.
    splits_sums = splits_sums and description.precision is Precision.FLOAT
    operations = list(description.sharded(rank, ranks).operations)
    products = [place for place, operation in enumerate(operations) if isinstance(operation, op.Linear)]
    for first, last in reversed(list(itertools.pairwise(products))):
        if any(isinstance(operation, _DIVIDED) for operation in operations[first:last]):
            operations[first : last + 1] = _Branch(rank, ranks).divide(
                operations[first : last + 1], splits_sums
            )
    return attrs.evolve(description, operations=tuple(operations))


@attrs.define
class _Branch:
    rank: int
    ranks: int
    # The operations that come later need these columns of x, and of each buffer.
    _x: Columns = attrs.field(factory=list)
    _buffers: dict[int, Columns] = attrs.field(factory=dict)

    def divide(self, branch: Sequence[op.Operation], splits_sums: bool) -> list[op.Operation]:
        *body, last = branch
        assert isinstance(last, op.Linear)
        for operation in body:
            self._check_heads(operation)
        (weight,) = last.weights
        outputs, inputs = weight.shape
        self._x = self._own(inputs, f"inputs of {weight.name}")
        ending: list[op.Operation]
        if splits_sums:
            ending = [op.Linear((share_of(weight, self._x, axis=1),)), op.AllReduce()]
        else:
            product = op.Linear((share_of(weight, self._own(outputs, f"outputs of {weight.name}")),))
            ending = [op.AllGather(self.ranks), product, op.AllGather(self.ranks)]
        backwards = reversed(list(zip(body, _widths(body), strict=True)))
        return [*reversed([self._back(operation, width) for operation, width in backwards]), *ending]

    def _own(self, count: int, what: str) -> Columns:
        each, left = divmod(count, self.ranks)
        if left:
            raise InvalidInputError(f"{count} {what} do not divide among {self.ranks} ranks")
        return list(range(self.rank * each, (self.rank + 1) * each))

    def _check_heads(self, operation: op.Operation) -> None:
        """Heads that several others share are copied, if there are fewer of them than ranks."""
        match operation:
            case op.Attend(heads=heads, kv_heads=shared):
                names = "attention heads", "KV heads"
            case op.DeltaRule(value_heads=heads, key_heads=shared):
                names = "recurrent value heads", "recurrent key heads"
            case _:
                return
        self._own(heads, names[0])
        if self.ranks % shared:
            self._own(shared, names[1])

    def _back(self, operation: op.Operation, width: int) -> op.Operation:
        """Return the rank's form of an operation that leaves x with `width` columns, and note its needs."""
        x = self._x
        match operation:
            case op.Linear(weights) | op.Bias(weights):
                return attrs.evolve(operation, weights=_shares(weights, x))
            case op.SiluGate() | op.GeluGate():
                self._x = x + _shifted(x, width)
            case op.Multiply(buffer):
                self._buffers[buffer] = x
            case op.Split(buffer):
                aside = self._buffers.pop(buffer)
                self._x = x + _shifted(aside, width)
                return op.Split(buffer, len(aside))
            case op.Restore(buffer, runs):
                sources = list(itertools.chain(*runs))
                self._buffers[buffer] = held = sorted({sources[column] for column in x})
                places = {column: place for place, column in enumerate(held)}
                return op.Restore(buffer, runs_of([places[sources[column]] for column in x]))
            case op.Save(buffer):
                self._x = self._buffers.pop(buffer)
            case op.HeadNorm(head_dim, norms):
                counts = map(len, _parts(_heads(x, head_dim), [count for count, _ in norms]))
                return attrs.evolve(operation, runs=tuple(zip(counts, (w for _, w in norms), strict=True)))
            case op.Convolve(weight=weight):
                return attrs.evolve(operation, weight=_shares([weight], x)[0])
            case op.Attend():
                return self._attend(operation)
            case op.DeltaRule():
                return self._delta_rule(operation)
            case _:
                raise InvalidInputError(f"tensor parallelism cannot divide {type(operation).__name__}")
        return operation

    def _attend(self, attend: op.Attend) -> op.Attend:
        size, heads = attend.head_dim, _heads(self._x, attend.head_dim)
        shared = sorted({head * attend.kv_heads // attend.heads for head in heads})
        if attend.writes:
            keys = _shifted(_columns(shared, size), attend.heads * size)
            self._x = self._x + keys + _shifted(keys, attend.kv_heads * size)
        sinks = attend.sinks and share_of(attend.sinks, heads)
        return attrs.evolve(attend, heads=len(heads), kv_heads=len(shared), sinks=sinks)

    def _delta_rule(self, rule: op.DeltaRule) -> op.DeltaRule:
        heads = _heads(self._x, rule.value_dim)
        if not rule.tiled:
            shared = sorted({head * rule.key_heads // rule.value_heads for head in heads})
        else:  # Neighbours have different keys, which repeat only over whole tiles.
            shared = [head % rule.key_heads for head in heads]
            shared = shared if len(heads) % rule.key_heads else shared[: rule.key_heads]
        keys, starts = _columns(shared, rule.key_dim), itertools.accumulate(rule.input_sizes, initial=0)
        parts = zip((keys, keys, self._x, heads, heads), starts, strict=False)
        self._x = [start + column for part, start in parts for column in part]
        rates, biases = share_of(rule.log_rates, heads), share_of(rule.time_biases, heads)
        return attrs.evolve(
            rule, key_heads=len(shared), value_heads=len(heads), log_rates=rates, time_biases=biases
        )


def _widths(operations: Sequence[op.Operation]) -> Iterator[int]:
    """Yield the width of the whole model's x after each operation of a branch."""
    width = 0
    for operation in operations:
        match operation:
            case op.Linear(weights):
                width = sum(weight.shape[0] for weight in weights)
            case op.SiluGate() | op.GeluGate():
                width //= 2
            case op.Split(width=aside):
                width -= aside
            case op.Restore(columns=runs):
                width = sum(map(len, runs))
            case op.Attend(heads=heads, head_dim=size) | op.DeltaRule(value_heads=heads, value_dim=size):
                width = heads * size
        yield width


def _shares(weights: Sequence[Weight], columns: Columns) -> tuple[Weight, ...]:
    parts = _parts(columns, [weight.shape[0] for weight in weights])
    return tuple(map(share_of, weights, parts))


def _parts(indices: Columns, sizes: Sequence[int]) -> Iterator[Columns]:
    """Deal the indices to parts of these sizes that lie side by side. Each part counts from its own start."""
    for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
        yield [index - start for index in indices if start <= index < end]


def _heads(columns: Columns, size: int) -> list[int]:
    return [column // size for column in columns[::size]]


def _columns(heads: Sequence[int], size: int) -> Columns:
    return [head * size + offset for head in heads for offset in range(size)]


def _shifted(columns: Columns, start: int) -> Columns:
    return [start + column for column in columns]
