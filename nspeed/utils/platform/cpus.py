"""The cores that this process may use, which of them are fast, and the CPU's name."""

import os
import platform
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nspeed.utils.platform import macos
from nspeed.utils.platform.linux import ROOT, cgroup_folders, first_number, system_text

if sys.platform == "win32":
    import winreg

    from nspeed.utils.platform import windows

_GROUP_CPUS = 64  # Windows numbers CPUs within processor groups.


class Core(NamedTuple):
    cpus: list[int]
    is_efficiency: bool = False  # One of a hybrid CPU's slow cores.


def usable_cores(root: Path = ROOT) -> list[Core]:
    """With the CPUs that the affinity mask allows."""
    if sys.platform == "win32":
        return windows_cores(windows.core_records(), windows.affinity_mask())
    elif sys.platform == "darwin":
        return macos_cores()
    else:
        return linux_cores(root, os.sched_getaffinity(0))


def linux_cores(root: Path, allowed: set[int]) -> list[Core]:
    """Intel's efficiency cores have a driver of their own. Arm's have half the largest capacity, or less."""
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in sorted(allowed)}
    by_siblings = defaultdict(list)
    for cpu, folder in folders.items():
        by_siblings[system_text(folder / "topology/thread_siblings_list") or f"cpu{cpu}"].append(cpu)
    capacities = {cpus[0]: first_number(folders[cpus[0]], "cpu_capacity") or 0 for cpus in by_siblings.values()}
    slow = {cpu for cpu, capacity in capacities.items() if 0 < 2 * capacity <= max(capacities.values())}
    for kind in ("cpu_atom", "cpu_lowpower"):
        for run in filter(None, system_text(root / "sys/devices" / kind / "cpus").split(",")):
            first, _, last = run.partition("-")
            slow.update(range(int(first), int(last or first) + 1))
    return [Core(cpus, cpus[0] in slow) for cpus in by_siblings.values()]


def macos_cores() -> list[Core]:
    """macOS has no affinity and does not number its CPUs, so these numbers only count them."""
    levels = [f"hw.perflevel{level}" for level in range(macos.sysctl_number("hw.nperflevels"))] or ["hw"]
    kinds = [
        macos.sysctl_text(f"{level}.name") == "Efficiency"
        for level in levels
        for _ in range(macos.sysctl_number(f"{level}.physicalcpu"))
    ]
    return [Core([cpu], is_efficiency) for cpu, is_efficiency in enumerate(kinds or [False] * (os.cpu_count() or 1))]


def windows_cores(records: bytes, mask: int | None) -> list[Core]:
    """A core's record has its size, its efficiency class, which is higher for faster cores, and its CPUs."""
    cores, at = [], 0
    while at < len(records):
        size, speed, bits, group = struct.unpack_from("<4xIxB22xQH", records, at)
        if mask is not None:
            bits &= mask if group == 0 else 0
        cores.append((speed, [_GROUP_CPUS * group + bit for bit in range(_GROUP_CPUS) if bits >> bit & 1]))
        at += size
    fastest = max(speed for speed, _ in cores)
    return [Core(cpus, speed < fastest) for speed, cpus in cores if cpus]


def quotas(root: Path = ROOT) -> Iterator[float]:
    """The quota, in cores, of each cgroup that has one."""
    for folder in cgroup_folders(root, "cpu") if sys.platform == "linux" else ():
        words = system_text(folder / "cpu.max").split() or [
            system_text(folder / "cpu.cfs_quota_us"),
            system_text(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
            yield int(words[0]) / int(words[1])


def has_one_cpu() -> bool:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0)) == 1
    else:
        return os.cpu_count() == 1


def cpu_name() -> str:
    name = ""
    if sys.platform == "win32":
        place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
            name = winreg.QueryValueEx(key, "ProcessorNameString")[0]
    elif sys.platform == "darwin":
        name = macos.sysctl_text("machdep.cpu.brand_string")
    else:
        lines = system_text(ROOT / "proc/cpuinfo").splitlines()
        name = next((line.partition(":")[2] for line in lines if line.startswith("model name")), "")
    return name.strip() or platform.processor() or platform.machine()
