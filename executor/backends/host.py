"""Finds the cores and the memory that this process may use.

psutil and the standard library know the machine, but not the limits that a container's cgroups set.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the physical cores that affinity allows, within every cgroup's CPU quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Hyperthreads share the arithmetic units and the memory queues that the kernels saturate.
    topology = root / "sys/devices/system/cpu"
    cores = len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed})
    for group in _cgroups(root, "cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        match (_read(group / "cpu.max") or version_1).split():
            case [quota, period] if quota.isdigit():
                # This rounds down, since a throttled thread would stall the others.
                cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def free_memory(root: Path = Path("/")) -> int:
    """Counts the bytes that can still be taken without swapping, and within every cgroup's limit."""
    free: int = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        limits = (_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        for limit in filter(str.isdigit, limits):
            free = min(free, int(limit) - _memory_in_use(group))
    return max(0, free)


def _memory_in_use(group: Path) -> int:
    """The page cache does not count: the kernel gives it up when the group reaches its limit."""
    used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or "0"
    stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    # In version 1, only the totals include the groups below.
    cached = (stat.get(f"total_{name}", stat.get(name, "0")) for name in ("active_file", "inactive_file"))
    return int(used) - sum(map(int, cached))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Gives the directories of this process's groups and of their ancestors, whose limits bind it too."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        # Version 1 names its controllers, and version 2 does not.
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
