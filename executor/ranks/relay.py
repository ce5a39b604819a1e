"""Rank 0's orders reach the other ranks as JSON, so that nothing on the network can make a rank run code."""

from typing import Any

import attrs

from executor.ranks.peers import Peers
from phases import SamplingParams
from phases.host.params import Grammar
from phases.mirror import Change, Orders

# Rank 0 steps only when its host asks. The others learn of its death from their connections.
_PATIENCE_SECONDS = 1e9


def relay(peers: Peers, own: Orders) -> Orders:
    if peers.place.rank == 0:
        peers.share([[_encode(change) for change in own.changes], own.seconds])
        return own
    peers.group.seconds = _PATIENCE_SECONDS
    changes, seconds = peers.share(None)[0]
    peers.group.seconds = peers.timeout
    return Orders(tuple(_decode(*change) for change in changes), tuple(seconds))


def _encode(change: Change) -> list[Any]:
    return [change.request, change.prompt, change.params and _fields(change.params)]


def _fields(params: SamplingParams) -> dict[str, Any]:
    grammar = params.grammar and [params.grammar.text, sorted(params.grammar.markers), params.grammar.subject]
    return attrs.asdict(params, recurse=False) | {"grammar": grammar}


def _decode(request: int, prompt: list[int], fields: dict[str, Any] | None) -> Change:
    if fields is None:
        return Change(request)
    if fields["grammar"]:
        text, markers, subject = fields["grammar"]
        fields["grammar"] = Grammar(text, frozenset(markers), subject)
    fields["logit_bias"] = {int(token): bias for token, bias in fields["logit_bias"].items()}
    return Change(request, tuple(prompt), SamplingParams(**fields))
