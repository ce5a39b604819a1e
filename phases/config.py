"""The loop's settings."""

from collections.abc import Iterable

import attrs

from phases.errors import InvalidInputError
from phases.shapes import Chain, DraftShape
from phases.validation import whole_number

DEFAULT_SHAPE = Chain(5)


def _token_set(ids: Iterable[int]) -> frozenset[int]:
    return frozenset(ids)


@attrs.frozen(kw_only=True)
class Config:
    max_context: int
    pages: int
    page_size: int = 16
    max_batch: int = 8
    chunk_tokens: int = 256  # The most prompt tokens in one forward.
    shape: DraftShape = DEFAULT_SHAPE
    overlap: bool = False
    eos_token_ids: frozenset[int] = attrs.field(default=frozenset(), converter=_token_set)

    def __attrs_post_init__(self) -> None:
        whole_number("max_context", self.max_context, 2)
        for name in ("page_size", "pages", "max_batch", "chunk_tokens"):
            whole_number(name, getattr(self, name), 1)
        if not isinstance(self.shape, DraftShape):
            raise InvalidInputError(f"shape must be a Chain or a StaticTree, not {self.shape!r:.40}")

    @property
    def kv_tokens(self) -> int:
        return self.pages * self.page_size
