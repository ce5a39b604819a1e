"""A trace is a JSON Lines record of an engine's steps, and a checker holds it to the rules."""

from phases.check.trace.checker import Finding, TraceChecker, TraceReport, check_trace
from phases.check.trace.writer import TraceWriter

__all__ = ["Finding", "TraceChecker", "TraceReport", "TraceWriter", "check_trace"]
