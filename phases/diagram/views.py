"""Each drawing of buffers or a draft tree is derived from what the engine runs."""

from phases.diagram.drawing import Drawing, Edge, Grid, Node
from phases.host.shapes import ROOT, DraftShape, tree_mask
from phases.machine.rows import Table
from phases.stages import plan_types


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
    nodes = (Node("root"), *(Node(str(n), (str(list(p)),)) for n, p in enumerate(shape.paths)))
    edges = (Edge(parent - ROOT, node - ROOT) for node, parent in enumerate(shape.parents))
    sizes = f"max_draft_len {shape.max_draft_len}, max_total_draft_tokens {shape.max_total_draft_tokens}"
    mask = Grid("tree_mask: what each row sees", names, tree_mask(shape.parents))
    return Drawing("Draft tree", nodes, tuple(edges), (sizes,), mask)
