"""The checker and the fuzzer make steps fail on purpose."""

import contextlib
import logging
from collections.abc import Iterator


class InjectedFaultError(RuntimeError):
    """A script or the fuzzer asked for this failure."""


@contextlib.contextmanager
def hushed_failures() -> Iterator[None]:
    """The loop logs each failed step, and here thousands fail on purpose."""

    def unplanned(record: logging.LogRecord) -> bool:
        return not (record.exc_info and isinstance(record.exc_info[1], InjectedFaultError))

    logger = logging.getLogger("specphase")
    logger.addFilter(unplanned)
    try:
        yield
    finally:
        logger.removeFilter(unplanned)
