"""The probe fuzzes a running engine from outside: through OpenAI's API, or as a function.

It needs no model of its own. Each check asks for one thing in two ways, and compares the replies.
"""

from typing import TYPE_CHECKING, Any

from phases.probe.report import Finding, Report

if TYPE_CHECKING:
    from phases.probe.search import assert_sound, probe

__all__ = ["Finding", "Report", "assert_sound", "probe"]


def __getattr__(name: str) -> Any:
    """Hypothesis and the HTTP client load on first use, so that the other commands start quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import phases.probe.search

    return getattr(phases.probe.search, name)
