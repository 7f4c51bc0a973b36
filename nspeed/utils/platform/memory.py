"""How much memory each limit leaves this process, and the most that it has held."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from nspeed.utils.platform import macos
from nspeed.utils.platform.linux import ROOT, cgroup_folders, first_number, named_numbers, system_text

if sys.platform == "win32":
    from nspeed.utils.platform import windows

# The free bytes, with the size of the container that leaves them, or None for the machine.
Budget: TypeAlias = tuple[int, int | None]

_NO_LIMIT = 1 << 60  # cgroups v1 spells it as nearly 2**63.
_ZFS_FIGURES = "proc/spl/kstat/zfs/arcstats"
_RLIMITS = (("Max address space", "VmSize", "`ulimit -v`"), ("Max data size", "VmData", "`ulimit -d`"))


def physical_budgets(root: Path = ROOT) -> Iterator[Budget]:
    """They err high, so that nothing is refused that would fit."""
    if sys.platform == "win32":
        yield max(windows.available_memory()), None
    elif sys.platform == "darwin":
        yield from macos_budgets()
    else:
        yield from _linux_budgets(root)


def address_budgets(root: Path = ROOT) -> Iterator[tuple[int, str]]:
    """What each limit on addresses leaves, with the command that sets it. Only Linux enforces them."""
    limits = system_text(root / "proc/self/limits") if sys.platform == "linux" else ""
    for title, usage, command in _RLIMITS:
        if limit := re.search(rf"^{title}\s+(\d+)", limits, re.MULTILINE):
            yield int(limit[1]) - named_numbers(root / "proc/self/status").get(usage, 0), command


def macos_budgets() -> Iterator[Budget]:
    """The level is the percentage of memory that the system could still compress or page out."""
    if nbytes := macos.sysctl_number("hw.memsize") * macos.sysctl_number("kern.memorystatus_level") // 100:
        yield nbytes, None


def _linux_budgets(root: Path) -> Iterator[Budget]:
    machine = named_numbers(root / "proc/meminfo")
    swap = machine.get("SwapFree", 0)
    if "MemAvailable" in machine:
        yield machine["MemAvailable"] + _zfs_cache(root) + swap, None
    for folder in cgroup_folders(root, "memory"):
        limit = first_number(folder, "memory.max", "memory.limit_in_bytes")
        if limit is None or limit > _NO_LIMIT:
            continue
        may_swap = first_number(folder, "memory.swap.max")
        if (with_swap := first_number(folder, "memory.memsw.limit_in_bytes")) is not None:
            may_swap = with_swap - limit
        free = limit - _held(folder)
        yield free + (swap if may_swap is None else min(swap, may_swap)), limit


def _zfs_cache(root: Path) -> int:
    """ZFS caches files by itself. It gives that memory back, but Linux does not count it as available."""
    sizes = dict(re.findall(r"^(size|c_min)\s+\d+\s+(\d+)$", system_text(root / _ZFS_FIGURES), re.MULTILINE))
    return max(0, int(sizes.get("size", 0)) - int(sizes.get("c_min", 0)))


def _held(folder: Path) -> int:
    """What a cgroup uses and the system cannot take back."""
    stat = named_numbers(folder / "memory.stat")
    if not stat:  # Some sandboxes give only the total, which may be all cache.
        return 0
    cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    # v1 has only the sum of the kernel's memory, which is large only with cached names of files.
    cached += stat.get("slab_reclaimable", first_number(folder, "memory.kmem.usage_in_bytes") or 0)
    return max(0, (first_number(folder, "memory.current", "memory.usage_in_bytes") or 0) - cached)


def reset_peak_rss() -> None:
    """Linux can forget the peak so far, so that a large model does not count against the ones after it."""
    if sys.platform == "linux":
        with suppress(OSError):
            (ROOT / "proc/self/clear_refs").write_bytes(b"5")


def peak_rss_mb() -> float | None:
    if sys.platform == "win32":
        return windows.peak_resident_bytes() / 1e6
    elif sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    else:
        # Unlike getrusage, this leaves out the peak of the program that started us.
        return named_numbers(ROOT / "proc/self/status").get("VmHWM", 0) / 1e6 or None
