"""What this machine offers: cores, instruction sets, and the limits of its memory and arithmetic."""

import itertools
import math
import os
from pathlib import Path

from nspeed import _native
from nspeed.errors import OptionError
from nspeed.utils.platform import cpus
from nspeed.utils.platform.cpus import cpu_name as cpu_name
from nspeed.utils.platform.linux import ROOT
from nspeed.utils.validation import whole_number

MAX_THREADS = 1024


def pinning_order(root: Path = ROOT) -> list[int]:
    """One CPU of every core, with the performance cores first, before the second of any."""
    cores = [core.cpus for core in sorted(cpus.usable_cores(root), key=lambda core: core.is_efficiency)]
    return [cpu for rank in itertools.zip_longest(*cores) for cpu in rank if cpu is not None]


def default_threads(root: Path = ROOT, *, sharing: int = 1, on_host: int = 1) -> int:
    """Physical performance cores, capped by the affinity mask and the container's quota.

    A second thread on one core adds nothing to a busy vector unit, and each op would wait for a slow core's last task.
    Of a split model's ranks, `sharing` may use these cores, and `on_host` count against the quota.
    """
    cores = cpus.usable_cores(root)
    count = sum(not core.is_efficiency for core in cores) or len(cores)
    quotas = (math.floor(quota / on_host) for quota in cpus.quotas(root))
    return max(1, min(count // sharing, MAX_THREADS, *quotas))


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


def measure_limits(threads: int) -> dict[str, float]:
    """The best rates of loops that only read 1 GB, or only multiply bytes. It takes a few seconds."""
    isa, threads = chosen_isa(), thread_count(threads)
    return {
        "read_gb_s": _native.measure_read_rate(isa, threads, 1 << 30) / 1e9,
        "int8_gops": _native.measure_int8_rate(isa, threads) / 1e9,
    }
