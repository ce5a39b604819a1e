"""Rows that several phases share are drawn once, from a choice node, which keeps a large machine readable."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from phases.diagram.drawing import Change, Edge, Node

_FEW_EDGES = 12  # So few read better without choice nodes.
_FEW_PHASES = 8  # With more, the edges back into a choice would cross everything else.


class Exit(NamedTuple):
    text: str  # An exit to a choice has none.
    target: int
    change: Change | None = None


def with_choices(
    phases: Sequence[Node], own_exits: Sequence[Sequence[Exit]]
) -> tuple[list[Node], list[Edge]]:
    nodes, exits = list(phases), [list(own) for own in own_exits]
    crowded, by_name = sum(map(len, exits)) > _FEW_EDGES, len(phases) > _FEW_PHASES
    while crowded and (shared := _most_shared(exits, by_name)):
        for index, own in enumerate(exits):
            if set(shared) <= set(own):
                exits[index] = [
                    *(w for w in own if w not in shared),
                    Exit("", len(nodes), nodes[index].change),
                ]
        nodes.append(Node(_letter(len(nodes) - len(phases)) if by_name else "", choice=True))
        exits.append(shared)

    edges = list(_edges(exits))
    if by_name:  # One edge into each choice is still drawn, to give it a place in the picture.
        entered = set()
        for index, edge in enumerate(edges):
            if nodes[edge.target].choice and not nodes[edge.source].choice:
                edges[index] = attrs.evolve(edge, by_name=edge.target in entered)
                entered.add(edge.target)
    return nodes, edges


def _edges(exits: Sequence[Sequence[Exit]]) -> Iterator[Edge]:
    for source, own in enumerate(exits):
        labels: dict[tuple[int, Change | None], list[str]] = {}
        for text, target, change in own:
            labels.setdefault((target, change), []).append(text)
        for (target, change), texts in labels.items():
            yield Edge(source, target, tuple(filter(None, texts)), change)


def _letter(index: int) -> str:
    return chr(ord("A") + index % 26) + str(index // 26 or "")


def _most_shared(exits: Sequence[Sequence[Exit]], by_name: bool) -> list[Exit]:
    """Return the exits that save the most edges when drawn once from a choice node, if any save some."""
    ways = dict.fromkeys(way for own in exits for way in own if way.text or not by_name)
    bits = {way: 1 << index for index, way in enumerate(ways)}
    masks = [sum(bits.get(way, 0) for way in set(own)) for own in exits]

    def saved(shared: int) -> int:
        users = sum(shared & mask == shared for mask in masks)
        return (users - 1) * shared.bit_count() - (2 if by_name else users)

    candidates = dict.fromkeys(one & other for one, other in itertools.combinations(masks, 2))
    best = max(candidates, key=saved, default=0)
    return [way for way, bit in bits.items() if bit & best] if saved(best) > 0 else []
