"""This module asks what the operating system knows of this process."""

import os
import resource
import sys
import time
from pathlib import Path


def seconds_since_start() -> float | None:
    """This includes the interpreter's start and the imports. Only Linux tells it."""
    if sys.platform != "linux":
        return None
    # Field 22 is the start, in ticks since boot. Field 2 is a name in brackets, which may hold anything.
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def peak_rss_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)
