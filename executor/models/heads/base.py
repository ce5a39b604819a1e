"""Each kind of draft head says through this class how its `config.json` becomes operations."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from torch import Tensor

from executor.models.description import Description
from executor.models.weights import Weight
from phases.errors import InvalidInputError

# If a head's files lack the weight of one of these names, the target lends its own.
EMBEDDING, OUTPUT_HEAD = "embed_tokens.weight", "lm_head.weight"


class HeadConfig(ABC):
    draft_vocab_size: int  # It has this many logits. If the target has more, the tensor `d2t` places them.
    unused_tensors: ClassVar[Collection[str]] = ()  # Its files may hold these, though nothing reads them.
    usually_borrowed: ClassVar[Collection[str]] = ()  # A random head leaves these out.

    @staticmethod
    @abstractmethod
    def recognises(settings: Mapping[str, Any]) -> bool: ...

    @classmethod
    @abstractmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self: ...

    @abstractmethod
    def tap(self, target: Description) -> Description:
        """Make the target give the features that the head takes, or refuse one that it was not made for."""

    @abstractmethod
    def describe(self) -> Description: ...

    def fitted_to(self, target: Description, tensors: Collection[str]) -> Self:
        """Settle what the config leaves to the target, or to the names of the head's tensors."""
        return self

    def small_weights(self) -> tuple[Weight, ...]:
        """List the float tensors that the drafter reads itself, which no operation names."""
        return ()

    def index_tensors(self) -> dict[str, Tensor]:
        """Give the integer tensors that the drafter reads itself, as a random head has them."""
        return {}


def check_sizes(target: Description, hidden_size: int, vocab_size: int) -> None:
    for name, own, theirs in (
        ("hidden size", hidden_size, target.hidden_size),
        ("vocabulary size", vocab_size, target.vocab_size),
    ):
        if own != theirs:
            raise InvalidInputError(f"the head is for a target with {name} {own}, and this has {theirs}")
