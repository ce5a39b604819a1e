"""These settings bound a run of the probe."""

from collections.abc import Sequence

import attrs

from phases.host.validation import real_number, whole_number


def _names(names: Sequence[str]) -> tuple[str, ...]:
    listed = names if isinstance(names, str) else ",".join(names)
    return tuple(name.strip().lower() for name in listed.split(",") if name.strip())


@attrs.frozen(kw_only=True)
class Settings:
    model: str | None = None
    requests: int = 300  # This counts both engines' requests, those for shrinking included.
    seconds: float | None = None  # No request starts after this long.
    seed: int = 0
    concurrency: int = 4
    tolerance: float = 0.5  # Logprobs that are this close are a near-tie.
    max_context: int | None = None
    timeout: float = 120.0
    only: tuple[str, ...] = attrs.field(default=(), converter=_names)
    skip: tuple[str, ...] = attrs.field(default=(), converter=_names)

    def __attrs_post_init__(self) -> None:
        whole_number("requests", self.requests, 1)
        whole_number("seed", self.seed, 0)
        whole_number("concurrency", self.concurrency, 1, 64)
        real_number("tolerance", self.tolerance, 0, 10)
        real_number("timeout", self.timeout, 0, 86_400, above=True)
        if self.seconds is not None:
            real_number("seconds", self.seconds, 0, 1e9, above=True)
        if self.max_context is not None:
            whole_number("max_context", self.max_context, 64, 1 << 21)
