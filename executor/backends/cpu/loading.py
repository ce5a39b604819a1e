"""Turns a description and its weights into a native program. This module needs the extension."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import assert_never

from executor.backends.cpu import formats
from executor.backends.cpu._native import Activation, Context, Format, Gate, Program
from executor.backends.cpu.formats import Role
from executor.backends.cpu.model import Loaded, RowWork
from executor.backends.cpu.weights import HeldWeights
from executor.backends.sizes import count_values
from executor.models import operations as op
from executor.models.description import Description
from executor.models.weights import Weight
from phases.errors import InvalidInputError

CHEAP_HEAD_VOCABULARY = 8192  # A smaller head costs too little to be worth a second pass.


def build_program(
    context: Context,
    description: Description,
    own_weights: HeldWeights,
    quantize: str | None,
    target: Loaded | None,
) -> Loaded:
    """The program shares the matrices. It copies the other weights, and makes a cheap head of its own."""
    d = description
    program = Program(context, d.logit_cap or 0)
    windows = d.windows
    if target and d.reads_target_kv:
        program.borrow_caches(target.program)
        windows = target.windows
    matrix, values = functools.partial(own_weights.lend, program), own_weights.values
    has_cheap_head = d.only_drafts and quantize is not None and d.vocab_size >= CHEAP_HEAD_VOCABULARY
    distinct_ropes = dict.fromkeys(attend.rope for attend in d.attentions if attend.rope)
    ropes = {rope: program.new_rope(rope.frequencies, rope.factor) for rope in distinct_ropes}
    for operation in _dropping_rows_early(description):
        match operation:
            case op.Embed(table):
                program.embed(matrix(table))
            case op.AddNorm(weight, eps):
                program.add_norm(values(weight), eps)
            case op.Norm(weight, eps):
                program.norm(values(weight), eps)
            case op.HeadNorm(head_dim, runs, eps):
                program.head_norm([(count, values(own) or [1.0] * head_dim) for count, own in runs], eps)
            case op.Linear((head,)) if operation is d.operations[-1] and has_cheap_head:
                program.cheap_head(matrix(head))
            case op.Linear(weights):
                program.linear([matrix(weight) for weight in weights])
            case op.Bias(weights):
                program.bias(values(*weights))
            case op.Scale(factor):
                program.scale(factor)
            case op.ScaleStream(weight):
                program.scale(values(weight)[0], with_residual=True)
            case op.SiluGate() | op.GeluGate():
                program.gate(_gate(operation))
            case op.Save(buffer):
                program.save(buffer)
            case op.Restore(buffer, columns):
                program.restore(buffer, [(run.start, run.stop) for run in columns])
            case op.Split(buffer, width):
                program.split(buffer, width)
            case op.Add(buffer):
                program.add(buffer)
            case op.Multiply(buffer, activation):
                program.multiply(buffer, Activation[activation.name])
            case op.Attend(cache, settings, heads, kv_heads, head_dim, rope, sinks, writes):
                scoring = settings.scale, settings.window, settings.soft_cap, settings.causal
                turning = ropes[rope] if rope else None
                program.attend(cache, heads, kv_heads, head_dim, *scoring, turning, values(sinks), writes)
            case op.Append(op.Attend(cache, own, _, kv_heads, head_dim, rope)):
                program.append_kv(cache, kv_heads, head_dim, own.window, ropes[rope] if rope else None)
            case op.StartBlock():
                program.start_block()
            case op.ConvolveBlock(weight, side, buffer):
                program.convolve_block(own_weights.side(weight, side), weight.shape[0], side, buffer)
            case op.Convolve(_, weight, activation):
                program.convolve(operation.input_size, own_weights.taps(weight), Activation[activation.name])
            case op.DeltaRule(_, key_heads, value_heads, key_dim, value_dim, log_rates, time_biases, tiled):
                sizes = key_heads, value_heads, key_dim, value_dim
                program.delta_rule(*sizes, values(log_rates), values(time_biases), tiled)
            case op.Mixture(router, experts, top_k, normalized, first, gate, bias, buffer, scales):
                held = [(matrix(e.gate), matrix(e.up), matrix(e.down), values(*e.biases)) for e in experts]
                options = _gate(gate), buffer, values(bias), values(scales)
                program.mixture(matrix(router), held, first, top_k, normalized, *options)
            case op.AllGather(ranks):
                program.gather(ranks)
            case op.AllReduce():
                raise InvalidInputError("the cpu back end splits no sum, so it cannot run AllReduce")
            case op.KeepLogitRows():
                program.keep_logit_rows()
            case op.Tap(source_buffer):
                program.tap(source_buffer)
            case op.TakeStates(width, projection, norms, eps):
                projected = matrix(projection) if projection else None
                program.take_states(width, projected, [values(norm) for norm in norms], eps)
            case op.JoinEmbedding(table, norm, eps, scale):
                program.join_embedding(matrix(table), values(norm), eps, scale)
            case _:
                assert_never(operation)
    row_work = _row_work(context, own_weights, _weights_of_one_row(d))
    return Loaded(program, row_work, windows, has_cheap_head)


def _gate(gate: op.Gate) -> Gate:
    if isinstance(gate, op.ClampedGate):
        return Gate(Activation.SILU, gate.alpha, gate.limit)
    return Gate(Activation.GELU if isinstance(gate, op.GeluGate) else Activation.SILU)


def float_formats(description: Description, quantize: str | None) -> dict[Weight, Format]:
    """Give the format that each matrix takes if it is stored as floats. A tied table is held as the head."""
    roles = dict(_roles([own for own in description.operations if not isinstance(own, op.AllGather)]))
    return {w: formats.format_for_floats(quantize, role, w.shape[1]) for w, role in roles.items()}


def _roles(operations: Sequence[op.Operation]) -> Iterator[tuple[Weight, Role]]:
    """A later role of the same weight replaces an earlier one."""
    linear = None
    for previous, operation in zip([None, *operations], operations, strict=False):
        match operation:
            case op.Embed(table) | op.JoinEmbedding(table):
                yield table, Role.TABLE
            case op.TakeStates(_, Weight() as projection):
                yield projection, Role.LAYER
            case op.Linear(weights):
                linear, is_down = operation, isinstance(previous, op.SiluGate | op.GeluGate)
                role = Role.HEAD if operation is operations[-1] else Role.SENSITIVE if is_down else Role.LAYER
                yield from ((weight, Role.ROUTER if weight.shape[0] == 1 else role) for weight in weights)
            case op.Attend(writes=True) if linear:
                yield linear.weights[:3][-1], Role.SENSITIVE  # A gate may follow the values.
            case op.DeltaRule(value_heads=heads) if linear:
                yield from ((weight, Role.ROUTER) for weight in linear.weights if weight.shape[0] == heads)
            case op.Mixture(router, experts):
                yield router, Role.ROUTER
                for expert in experts:
                    yield from ((expert.gate, Role.LAYER), (expert.up, Role.LAYER))
                    yield expert.down, Role.SENSITIVE


def _dropping_rows_early(description: Description) -> list[op.Operation]:
    """Rows without logits are dropped once nothing reads them, so a prompt skips its last feed-forward."""
    operations = list(description.operations)
    if op.KeepLogitRows() in operations:
        end = operations.index(op.KeepLogitRows())
        kinds = op.Embed | op.TakeStates | op.JoinEmbedding | op.Attend | op.Recurrence | op.Tap
        readers = (
            index
            for index, operation in enumerate(operations[:end])
            if isinstance(operation, kinds | op.ConvolveBlock)
            or (isinstance(operation, op.Mixture) and operation.is_sharded)  # The ranks agreed on its rows.
        )
        operations.insert(max(readers, default=-1) + 1, operations.pop(end))
    return operations


def _weights_of_one_row(description: Description) -> Iterator[Weight]:
    for operation in description.operations:
        if isinstance(operation, op.Linear):
            yield from operation.weights
        elif isinstance(operation, op.Mixture):
            yield from (operation.router, *operation.experts[0].matrices * operation.top_k)


def _row_work(context: Context, held: HeldWeights, weights: Iterator[Weight]) -> RowWork:
    read, multiply_adds = 0, Counter[str]()
    for weight in weights:
        matrix = held.matrix(weight)
        bits = context.operand_bits(matrix.format.codes)
        read += matrix.bytes
        multiply_adds[f"int{bits}" if bits else "float"] += count_values([weight])
    return RowWork(read, dict(multiply_adds))
