"""The cores and memory that a process may use are read from cgroup files as the kernel writes them."""

import os
import types

import psutil
import pytest

from executor.backends.host import free_memory, usable_cores

GIB = 1 << 30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


SIBLINGS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}"
    for cpu in range(8)
}
VERSION_1 = {
    "proc/self/cgroup": "3:memory:/job\n2:cpu,cpuacct:/job",
    "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000",
}
VERSION_2 = {"proc/self/cgroup": "0::/pod/job", "sys/fs/cgroup/pod/job/cpu.max": "max 100000"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 6),
        (SIBLINGS, 4),
        (VERSION_1 | {"sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "-1"}, 6),
        (VERSION_1 | {"sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "300000"}, 3),
        (VERSION_2, 6),
        (VERSION_2 | {"sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 2),
        (VERSION_2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
    ],
)
def test_default_threads(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    assert usable_cores(write(tmp_path, files)) == cores


def memory_1(group, limit, used, stat=""):
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return VERSION_1 | {f"sys/fs/cgroup/memory/{group}/memory.{name}": text for name, text in files.items()}


def memory_2(group, **files):
    return VERSION_2 | {f"sys/fs/cgroup/{group}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        ({}, 20),
        (memory_1("job", 9223372036854771712, GIB), 20),
        (memory_1("job", 8 * GIB, GIB), 7),
        (memory_1("job", 8 * GIB, 6 * GIB, f"inactive_file 0\ntotal_inactive_file {2 * GIB}"), 4),
        # A container sees its own group at the root, though its path is the host's.
        (memory_1(".", 4 * GIB, GIB), 3),
        (memory_2("pod/job", max="max", high="max", current=GIB), 20),
        (memory_2("pod/job", max=64 * GIB, current=GIB), 20),
        (memory_2("pod/job", max=8 * GIB, high=6 * GIB, current=GIB), 5),
        (
            memory_2("pod/job", max=8 * GIB, current=7 * GIB, stat=f"active_file {GIB}\ninactive_file {GIB}"),
            3,
        ),
        (memory_2("pod/job", max=8 * GIB, current=GIB) | memory_2("pod", max=9 * GIB, current=7 * GIB), 2),
        (memory_2("pod/job", max="max", high=GIB, current=2 * GIB), 0),
    ],
)
def test_free_memory(tmp_path, monkeypatch, files, gibibytes):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=20 * GIB))
    assert free_memory(write(tmp_path, files)) == gibibytes * GIB


def test_this_machines_own_files_can_be_read():
    assert 0 < free_memory() <= psutil.virtual_memory().total
    assert 1 <= usable_cores() <= os.cpu_count()
