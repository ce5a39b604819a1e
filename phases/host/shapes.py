"""A draft's nodes are numbered level by level, without the root. A parent of -1 is the root."""

import bisect
import functools
from collections.abc import Sequence

import attrs

from phases.errors import InvalidInputError
from phases.host.validation import whole_number

MAX_DRAFT_TOKENS = 64
MAX_TOP_K = 16
ROOT = -1

Path = tuple[int, ...]


def lineage(parents: Sequence[int], node: int) -> tuple[int, ...]:
    """Return the nodes from depth 1 down to `node`. The root has none."""
    return () if node == ROOT else (*lineage(parents, parents[node]), node)


def tree_mask(parents: Sequence[int]) -> tuple[tuple[bool, ...], ...]:
    """Return a [1 + nodes, 1 + nodes] mask, root first, in which each row sees itself and its ancestors."""
    nodes = range(ROOT, len(parents))
    lineages = ({ROOT, *lineage(parents, node)} for node in nodes)
    return tuple(tuple(other in visible for other in nodes) for visible in lineages)


def accepted_path(parents: Sequence[int], tokens: Sequence[int], picks: Sequence[int]) -> tuple[int, ...]:
    """Find the longest path whose every token is the target's pick at its parent.

    `picks` starts at the root.
    """
    best: tuple[int, ...] = ()
    paths = {ROOT: best}
    for node, (parent, token) in enumerate(zip(parents, tokens, strict=True)):
        if parent in paths and token == picks[1 + parent]:
            paths[node] = (*paths[parent], node)
            best = max(best, paths[node], key=len)
    return best


@attrs.frozen
class DraftShape:
    """A shape has one path per node. Each number is a rank among the parent's candidates; 0 is the best."""

    paths: tuple[Path, ...]

    @property
    def max_draft_len(self) -> int:
        """Return the depth of the tree."""
        return len(self.paths[-1])

    @property
    def max_total_draft_tokens(self) -> int:
        """Count the nodes, without the root."""
        return len(self.paths)

    @property
    def is_chain(self) -> bool:
        """Say whether every draft of this shape is a chain."""
        return self.max_draft_len == self.max_total_draft_tokens

    @functools.cached_property
    def parents(self) -> tuple[int, ...]:
        nodes = {path: node for node, path in enumerate(self.paths)}
        return tuple(nodes.get(path[:-1], ROOT) for path in self.paths)

    @property
    def depths(self) -> tuple[int, ...]:
        """Return how far each node's position lies past the root's."""
        return tuple(map(len, self.paths))

    @functools.cached_property
    def frontiers(self) -> tuple[tuple[int, ...], ...]:
        """List the parent nodes at each depth but the last. Each group is one drafter forward's rows."""
        inner = sorted(set(self.parents) - {ROOT})
        depths = range(1, self.max_draft_len)
        return tuple(tuple(node for node in inner if len(self.paths[node]) == depth) for depth in depths)

    @property
    def widest_frontier(self) -> int:
        return max(map(len, self.frontiers), default=1)

    def scratch_slots(self, nodes: int) -> int:
        """Return the most drafter KV slots that drafting so many nodes writes."""
        return nodes - 1

    def nodes_within(self, depth: int) -> int:
        return bisect.bisect_right(self.paths, depth, key=len)

    def within(self, depth: int) -> "DraftShape":
        """Cut the shape to a depth."""
        if depth >= self.max_draft_len:
            return self
        if isinstance(self, DynamicTree):
            scored = self.top_k + (depth - 1) * self.top_k**2
            return DynamicTree(depth, self.top_k, min(len(self.paths), scored))
        return Chain(depth) if isinstance(self, Chain) else StaticTree(self.paths[: self.nodes_within(depth)])

    def first(self, nodes: int) -> "DraftShape":
        """Cut the shape to its first `nodes` nodes, which are still a tree."""
        return self if nodes >= len(self.paths) else DraftShape(self.paths[:nodes])


class Chain(DraftShape):
    """A chain takes the drafter's best token, `length` times over."""

    __slots__ = ()

    def __init__(self, length: int) -> None:
        length = whole_number("a chain's length", length, 1, MAX_DRAFT_TOKENS)
        super().__init__(tuple((0,) * depth for depth in range(1, length + 1)))

    def __repr__(self) -> str:
        return f"Chain({len(self.paths)})"


class StaticTree(DraftShape):
    """A static tree is given in TensorRT-LLM's `eagle_choices` notation, such as `[[0], [1], [0, 0]]`."""

    __slots__ = ()

    def __init__(self, choices: Sequence[Sequence[int]]) -> None:
        if not isinstance(choices, list | tuple) or not choices:
            raise InvalidInputError("a tree is a non-empty list of paths, such as [[0], [1], [0, 0]]")
        paths = {_path(choice) for choice in choices}
        if len(paths) > MAX_DRAFT_TOKENS:
            raise InvalidInputError(f"the tree has {len(paths)} nodes; the limit is {MAX_DRAFT_TOKENS}")
        ordered = tuple(sorted(paths, key=lambda path: (len(path), path)))
        for path in ordered:
            if len(path) > 1 and path[:-1] not in paths:
                raise InvalidInputError(f"the tree lists {list(path)} but not its parent {list(path[:-1])}")
        super().__init__(ordered)

    def __repr__(self) -> str:
        return f"StaticTree({[list(path) for path in self.paths]})"


class DynamicTree(DraftShape):
    """At each depth the `top_k` likeliest nodes get `top_k` children, and the likeliest `nodes` are kept.

    `paths` is the tree that this gives when each rank is half as likely as the one before, with the best path
    at full depth. A drafter without probabilities drafts that.
    """

    __slots__ = ("top_k",)
    top_k: int

    def __init__(self, depth: int, top_k: int, nodes: int) -> None:
        depth = whole_number("a dynamic tree's depth", depth, 1, MAX_DRAFT_TOKENS)
        top_k = whole_number("a dynamic tree's top_k", top_k, 1, MAX_TOP_K)
        scored = top_k + (depth - 1) * top_k**2
        name = f"the nodes of a dynamic tree of depth {depth} and top_k {top_k}"
        nodes = whole_number(name, nodes, depth, min(scored, MAX_DRAFT_TOKENS))
        candidates: list[Path] = []
        frontier: list[Path] = [()]
        for _ in range(depth):
            children = sorted(((*path, rank) for path in frontier for rank in range(top_k)), key=sum)
            candidates, frontier = candidates + children, children[:top_k]
        kept = sorted(candidates, key=lambda path: (sum(path), len(path)))[:nodes]
        super().__init__(tuple(sorted(kept, key=lambda path: (len(path), path))))
        object.__setattr__(self, "top_k", top_k)

    @property
    def widest_frontier(self) -> int:
        return self.top_k

    def scratch_slots(self, nodes: int) -> int:
        return (min(self.max_draft_len, nodes) - 1) * self.top_k

    @property
    def is_chain(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DynamicTree) and (self.paths, self.top_k) == (other.paths, other.top_k)

    def __hash__(self) -> int:
        return hash((self.paths, self.top_k))

    def __reduce__(self) -> tuple[type, tuple[int, int, int]]:
        return DynamicTree, (self.max_draft_len, self.top_k, len(self.paths))

    def __repr__(self) -> str:
        return f"DynamicTree(depth={self.max_draft_len}, top_k={self.top_k}, nodes={len(self.paths)})"


def _path(choice: Sequence[int]) -> Path:
    if not isinstance(choice, list | tuple) or not 0 < len(choice) <= MAX_DRAFT_TOKENS:
        raise InvalidInputError(f"a path is a list of 1 to {MAX_DRAFT_TOKENS} ranks, not {choice!r:.40}")
    return tuple(whole_number("a rank in a tree", rank, 0, MAX_DRAFT_TOKENS - 1) for rank in choice)
