"""The facts that decide the next phase, and the named, pure guards over them."""

import attrs


@attrs.frozen
class Facts:
    """Each is true when it is true on any rank."""

    features_waiting: bool = False  # The last target forward left something that the drafter must take.
    prompt_admitted: bool = False
    chunk_ran: bool = False  # The last target forward was a prompt chunk.
    running: bool = False
    speculating: bool = False  # A running request has room for a draft.
    drafter_behind: bool = False
    proposed: bool = False
    extra: frozenset[str] = frozenset()  # Those of the table's own `extra_facts` that hold.

    def __or__(self, other: "Facts") -> "Facts":
        names = attrs.fields_dict(Facts)
        return Facts(**{name: getattr(self, name) | getattr(other, name) for name in names})


def always(facts: Facts) -> bool:
    return True


def features_waiting(facts: Facts) -> bool:
    return facts.features_waiting


def chunk_due(facts: Facts) -> bool:
    """A prompt is admitted, and the running requests have had a round since the last chunk."""
    return not facts.features_waiting and facts.prompt_admitted and not (facts.running and facts.chunk_ran)


def _round_due(facts: Facts) -> bool:
    return not facts.features_waiting and not chunk_due(facts) and facts.running


def drafter_behind(facts: Facts) -> bool:
    return _round_due(facts) and facts.speculating and facts.drafter_behind


def drafter_ready(facts: Facts) -> bool:
    return _round_due(facts) and facts.speculating and not facts.drafter_behind


def not_speculating(facts: Facts) -> bool:
    return _round_due(facts) and not facts.speculating


def no_work(facts: Facts) -> bool:
    return not (facts.features_waiting or facts.prompt_admitted or facts.running)


def proposed(facts: Facts) -> bool:
    return facts.proposed


def nothing_proposed(facts: Facts) -> bool:
    return not facts.proposed
