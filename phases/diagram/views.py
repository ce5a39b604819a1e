"""Each drawing of a table, buffers or a draft tree is derived from what the engine runs."""

import itertools
from collections.abc import Sequence

from phases.diagram.drawing import Drawing, Edge, Grid, Node
from phases.host.shapes import ROOT, DraftShape, tree_mask
from phases.machine.expressions import always, label
from phases.machine.rows import Row, Table, Trigger
from phases.stages import plan_types

_Exit = tuple[str, int]  # An exit is a label, and the node that it leads to.
_FEW_EDGES = 12  # So few read better without choice nodes.


def draw_table(table: Table, title: str = "Phases") -> Drawing:
    """Every row is an edge, a path through a choice node, or a note. Notes also define the named guards."""
    states = table.states
    nodes = [Node(state, initial=state == table.initial) for state in states]
    exits: list[list[_Exit]] = [[] for _ in states]
    notes = []
    for trigger in dict.fromkeys(row.trigger for row in table.rows):
        rows = [row for row in table.rows if row.trigger == trigger]
        if len(rows) > 1 and all(row.source == row.target and row.guard is always for row in rows):
            notes.append(f"{trigger}: stays in {_among([row.source for row in rows], states)}")
            continue
        for row in rows:
            exits[states.index(row.source)].append((_label(row), states.index(row.target)))

    crowded = sum(map(len, exits)) > _FEW_EDGES
    while crowded and (shared := _most_shared(exits)):
        for index, own in enumerate(exits):
            if set(shared) <= set(own):
                exits[index] = [*(way for way in own if way not in shared), ("", len(nodes))]
        nodes.append(Node("", choice=True))
        exits.append(shared)

    edges = (
        Edge(source, target, tuple(text for text, end in own if end == target and text))
        for source, own in enumerate(exits)
        for target in dict.fromkeys(end for _, end in own)
    )
    notes += (f"{guard} = {guard.definition}" for guard in table.named_guards)
    return Drawing(title, tuple(nodes), tuple(edges), tuple(notes))


def draw_buffers(table: Table, title: str = "Buffers", *, features: bool = True) -> Drawing:
    """Draw each phase's buffers. Turn `features` off for a drafter that needs none of the target's."""
    nodes = []
    for phase, plan_type in plan_types(table).items():
        shapes = tuple(
            f"{name} [{', '.join(sizes)}]"
            for name, sizes in plan_type.buffers.items()
            if features or "feature_size" not in sizes
        )
        if shapes:
            nodes.append(Node(phase, shapes))
    return Drawing(title, tuple(nodes))


def draw_tree(shape: DraftShape) -> Drawing:
    names = ("root", *map(str, range(shape.max_total_draft_tokens)))
    nodes = (Node("root", initial=True), *(Node(str(n), (str(list(p)),)) for n, p in enumerate(shape.paths)))
    edges = (Edge(parent - ROOT, node - ROOT) for node, parent in enumerate(shape.parents))
    sizes = f"max_draft_len {shape.max_draft_len}, max_total_draft_tokens {shape.max_total_draft_tokens}"
    mask = Grid("tree_mask: what each row sees", names, tree_mask(shape.parents))
    return Drawing("Draft tree", nodes, tuple(edges), (sizes,), mask)


def _label(row: Row) -> str:
    if row.guard is always:
        return row.trigger
    return label(row.guard) if row.trigger == Trigger.STEP else f"{row.trigger} [{label(row.guard)}]"


def _among(some: Sequence[str], states: Sequence[str]) -> str:
    others = [state for state in states if state not in some]
    if len(others) >= len(some):
        return ", ".join(some)
    return "any state" + (f" but {', '.join(others)}" if others else "")


def _most_shared(exits: Sequence[Sequence[_Exit]]) -> list[_Exit]:
    """Return the exits that save the most edges when drawn once from a choice node, if any save some."""

    def saved(shared: Sequence[_Exit]) -> int:
        users = sum(set(shared) <= set(own) for own in exits)
        return users * len(shared) - users - len(shared)

    candidates = ([way for way in one if way in other] for one, other in itertools.combinations(exits, 2))
    best = max(candidates, key=saved, default=[])
    return best if saved(best) > 0 else []
