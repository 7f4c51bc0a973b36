"""What this machine offers: cores, instruction sets, and the limits of its memory and arithmetic."""

import itertools
import math
import os
import platform
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from nspeed import _native
from nspeed.errors import OptionError
from nspeed.utils.validation import whole_number

MAX_THREADS = 1024


def system_text(path: Path) -> str:
    """A file of /proc or /sys, which is empty if this system lacks it."""
    try:
        return path.read_text().strip()
    except (OSError, UnicodeError):
        return ""


def _cores(root: Path) -> list[list[int]]:
    """The CPUs that this process may use, by core. A second thread on one core adds nothing to a busy vector unit."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = defaultdict(list)
    for cpu in sorted(cpus):
        siblings = system_text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores[siblings or f"cpu{cpu}"].append(cpu)
    return list(cores.values())


def pinning_order(root: Path = Path("/")) -> list[int]:
    """One CPU of every core, before the second of any."""
    return [cpu for rank in itertools.zip_longest(*_cores(root)) for cpu in rank if cpu is not None]


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of each above it, in cgroups v2 and v1."""
    for line in system_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(group.lstrip("/"))
            yield from (mount / level for level in (own, *own.parents))


def _cpu_quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of each cgroup that has one."""
    for folder in cgroup_folders(root, "cpu"):
        words = system_text(folder / "cpu.max").split() or [
            system_text(folder / "cpu.cfs_quota_us"),
            system_text(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
            yield int(words[0]) / int(words[1])


def default_threads(root: Path = Path("/"), *, sharing: int = 1, on_host: int = 1) -> int:
    """Physical cores, capped by the affinity mask and the container's quota.

    Of a split model's ranks, `sharing` may use these cores, and `on_host` count against the quota.
    """
    quotas = (math.floor(quota / on_host) for quota in _cpu_quotas(root))
    return max(1, min(len(_cores(root)) // sharing, MAX_THREADS, *quotas))


def thread_count(threads: int | None) -> int:
    return default_threads() if threads is None else whole_number("threads", threads, 1, MAX_THREADS)


def chosen_isa() -> str:
    """The best instruction set of this CPU, or the one that NSPEED_ISA names."""
    available = _native.available_isas()
    given = os.environ.get("NSPEED_ISA", "")
    name = given.strip().lower().replace("-", "_") or available[0]
    name = "avx512_vnni" if name == "avx512" else name
    if name not in available:
        raise OptionError(f"NSPEED_ISA is {given!r}, but this CPU offers {', '.join(available)}.")
    return name


def cpu_name() -> str:
    for line in system_text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def measure_limits(threads: int) -> dict[str, float]:
    """The best rates of loops that only read 1 GB, or only multiply bytes. It takes a few seconds."""
    isa, threads = chosen_isa(), thread_count(threads)
    return {
        "read_gb_s": _native.measure_read_rate(isa, threads, 1 << 30) / 1e9,
        "int8_gops": _native.measure_int8_rate(isa, threads) / 1e9,
    }
