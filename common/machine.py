"""How much of this machine a process may use. A container or a service manager may allow less than there is."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CONTROL_GROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """The cores that this process may run on, or the whole cores of its CPU quota if those are fewer."""
    process = psutil.Process()
    counts = [len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1]
    for group in _groups("cpu"):
        # Version 2 of control groups has both numbers in one file, and version 1 has a file for each.
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            counts.append(quota[0] // quota[1])
    return max(1, min(counts))


def memory() -> int:
    """The bytes that are free, or this process's limit if that is lower."""
    sizes = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        sizes += _numbers(group, "memory.max", "memory.limit_in_bytes")
    return min(sizes)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control groups, and of the groups above them, whose limits apply too."""
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_CONTROL_GROUPS / controllers / each for each in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in those of the files that exist. 'max' and -1, which both mean no limit, are left out."""
    files = [group / name for name in names if (group / name).is_file()]
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]
