"""How much memory the process can still take, and the refusal of what does not fit.

Linux grants almost any request, and kills the process once the pages are used. So only a look beforehand can turn a
lack of memory into an error. Other systems offer no such figures here, and nothing is refused on them.
"""

import logging
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nspeed.errors import OutOfMemoryError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.weights.ggml_weights import GgmlWeight
from nspeed.utils.files import size_text
from nspeed.utils.system import cgroup_folders, system_text

ROOT = Path("/")
# Left for Python and the tokenizer, whose Rust code ends the process if an allocation fails.
RESERVE = 8 * 10**6
# A look takes a few reads of /proc, so a step takes one only after this much, or a quarter of what was free.
_MOST_UNSEEN = 256 * 10**6
_STALE_S = 1.0  # Other programs take memory too.
_NO_LIMIT = 1 << 60  # cgroups v1 spells it as nearly 2**63.
_ZFS_FIGURES = "proc/spl/kstat/zfs/arcstats"
_RLIMITS = (("Max address space", "VmSize", "`ulimit -v`"), ("Max data size", "VmData", "`ulimit -d`"))

_log = logging.getLogger("nspeed")


class MemoryBudget(NamedTuple):
    """What one limit leaves. Cached pages of files count as free, since the system drops them when it must."""

    nbytes: int
    limit: str

    def __str__(self) -> str:
        return f"{self.limit} leaves {size_text(self.nbytes)}"


def _numbers(path: Path) -> dict[str, int]:
    """Lines such as `MemAvailable: 12 kB` and `active_file 4096`, in bytes."""
    found = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", system_text(path), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in found}


def _number(folder: Path, *names: str) -> int | None:
    return next((int(text) for name in names if (text := system_text(folder / name)).isdigit()), None)


def _zfs_cache() -> int:
    """ZFS caches files by itself. It gives that memory back, but Linux does not count it as available."""
    sizes = dict(re.findall(r"^(size|c_min)\s+\d+\s+(\d+)$", system_text(ROOT / _ZFS_FIGURES), re.MULTILINE))
    return max(0, int(sizes.get("size", 0)) - int(sizes.get("c_min", 0)))


def _held(folder: Path) -> int:
    """What a cgroup uses and the system cannot take back. It errs low, so as to refuse nothing that fits."""
    stat = _numbers(folder / "memory.stat")
    if not stat:  # Some sandboxes give only the total, which may be all cache.
        return 0
    cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    # v1 has only the sum of the kernel's memory, which is large only with cached names of files.
    cached += stat.get("slab_reclaimable", _number(folder, "memory.kmem.usage_in_bytes") or 0)
    return max(0, (_number(folder, "memory.current", "memory.usage_in_bytes") or 0) - cached)


def _physical_rooms() -> Iterator[tuple[int, str]]:
    machine = _numbers(ROOT / "proc/meminfo")
    swap = machine.get("SwapFree", 0)
    if "MemAvailable" in machine:
        yield machine["MemAvailable"] + _zfs_cache() + swap, "this machine"
    for folder in cgroup_folders(ROOT, "memory"):
        limit = _number(folder, "memory.max", "memory.limit_in_bytes")
        if limit is None or limit > _NO_LIMIT:
            continue
        may_swap = _number(folder, "memory.swap.max")
        if (with_swap := _number(folder, "memory.memsw.limit_in_bytes")) is not None:
            may_swap = with_swap - limit
        free = limit - _held(folder)
        yield free + (swap if may_swap is None else min(swap, may_swap)), f"the container's limit of {size_text(limit)}"


def _address_rooms() -> Iterator[tuple[int, str]]:
    limits = system_text(ROOT / "proc/self/limits")
    for title, usage, command in _RLIMITS:
        if limit := re.search(rf"^{title}\s+(\d+)", limits, re.MULTILINE):
            yield int(limit[1]) - _numbers(ROOT / "proc/self/status").get(usage, 0), command


def free_memory(reserve: int = RESERVE, *, physical: bool = False) -> MemoryBudget | None:
    """The tightest limit, if any is known. `physical` leaves out those on addresses, which a mapped file has met."""
    if os.environ.get("NSPEED_MEMORY_CHECK", "").lower() in ("0", "off"):
        return None
    rooms = [*_physical_rooms(), *(() if physical else _address_rooms())]
    return min((MemoryBudget(max(0, nbytes - reserve), limit) for nbytes, limit in rooms), default=None)


class MemoryMonitor:
    """Tells whether more memory can be had, and looks at the system only now and then."""

    def __init__(self) -> None:
        self._unseen, self._stale_at = 0, 0.0

    def shortage(self, nbytes: int, reserve: int = RESERVE) -> MemoryBudget | None:
        """The limit that `nbytes` would break. If there is none, they count as taken."""
        if not nbytes or (nbytes <= self._unseen and time.monotonic() < self._stale_at):
            self._unseen -= nbytes
            return None
        room, self._stale_at = free_memory(reserve), time.monotonic() + _STALE_S
        if room is not None and nbytes > room.nbytes:
            self._unseen = 0
            return room
        self._unseen = _MOST_UNSEEN if room is None else min(_MOST_UNSEEN, (room.nbytes - nbytes) // 4)
        return None


def check_weights(file: ModelFile, *, interleave: bool) -> None:
    """Weights that run from the map only get slow when they do not fit. Those that are copied cannot run at all."""
    weights = file.weights.values()
    total = sum(weight.data_bytes for weight in weights)
    retiled = sum(weight.data_bytes for weight in weights if isinstance(weight, GgmlWeight) and weight.panels is None)
    copied = retiled + total * interleave
    if copied and (room := free_memory()) and copied > room.nbytes:
        other = "set numa to off" if interleave else "one in ns-quantize's own formats, which run from the disk"
        raise OutOfMemoryError(
            f"{file.path} is too large for memory: its weights need {size_text(copied)}, and {room}. "
            f"Use a smaller file, or {other}."
        )
    if (room := free_memory(physical=True)) and total > room.nbytes:
        _log.warning(
            "%s is too large for memory: its weights take %s, and %s. They may be read from the disk for every token, "
            "which is very slow. Quantize to fewer bits, or use a smaller model.",
            file.path,
            size_text(total),
            room,
        )
