"""Reads the files in which Linux describes the machine and the process. `root` lets a test stand in for them."""

import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def system_text(path: Path) -> str:
    """A file of /proc or /sys, which is empty if this system lacks it."""
    try:
        return path.read_text("utf-8").strip()
    except (OSError, UnicodeError):
        return ""


def named_numbers(path: Path) -> dict[str, int]:
    """Lines such as `MemAvailable: 12 kB` and `active_file 4096`, with sizes in bytes."""
    found = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", system_text(path), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in found}


def first_number(folder: Path, *names: str) -> int | None:
    return next((int(text) for name in names if (text := system_text(folder / name)).isdigit()), None)


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of each above it, in cgroups v2 and v1."""
    for line in system_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(group.lstrip("/"))
            yield from (mount / level for level in (own, *own.parents))
