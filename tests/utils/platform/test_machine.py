"""Cores and memory: this system's own figures, and those of other machines as their systems report them."""

import os
import struct

import pytest

from nspeed.utils import system
from nspeed.utils.platform import cpus, macos, memory


def test_this_machine_has_cores_memory_and_a_name():
    order = system.pinning_order()
    assert 1 <= system.default_threads() <= len(set(order)) == len(order) <= os.cpu_count()
    assert system.cpu_name()
    assert all(10**6 < nbytes < 10**14 for nbytes, _ in memory.physical_budgets())
    assert list(memory.physical_budgets())
    assert 5 < memory.peak_rss_mb() < 10**5


@pytest.fixture
def sysctl(monkeypatch):
    values = {}

    def encoded(name):
        value = values.get(name, b"")
        return value.to_bytes(8 if value >> 32 else 4, "little") if isinstance(value, int) else value

    monkeypatch.setattr(macos, "_sysctl", encoded)
    return values


@pytest.mark.parametrize(
    ("levels", "threads"),
    [({"Performance": 6, "Efficiency": 4}, 6), ({"Super": 6, "Performance": 12}, 18), ({"Standard": 3}, 3), ({}, 5)],
)
def test_a_mac_uses_all_but_its_efficiency_cores(sysctl, monkeypatch, tmp_path, levels, threads):
    sysctl.update({"hw.physicalcpu": 5, "hw.nperflevels": len(levels)})
    for level, (name, count) in enumerate(levels.items()):
        sysctl.update({f"hw.perflevel{level}.name": name.encode() + b"\0", f"hw.perflevel{level}.physicalcpu": count})
    monkeypatch.setattr(cpus, "usable_cores", lambda _: cpus.macos_cores())
    assert system.default_threads(tmp_path) == threads


def test_a_mac_has_the_memory_that_it_can_still_free(sysctl):
    assert not list(memory.macos_budgets())
    sysctl.update({"hw.memsize": 16 << 30, "kern.memorystatus_level": 25})
    assert list(memory.macos_budgets()) == [(4 << 30, None)]


def core_record(efficiency_class, mask, group=0):
    """Relationship, size, flags, class, reserved, group count, and one GROUP_AFFINITY."""
    return struct.pack("<IIBB20sHQH6s", 0, 48, mask.bit_count() > 1, efficiency_class, b"", 1, mask, group, b"")


HYBRID = [core_record(0, 0b1), core_record(1, 0b110), core_record(1, 0b11000), core_record(0, 0b100000)]


@pytest.mark.parametrize(
    ("records", "mask", "threads", "order"),
    [
        (HYBRID, None, 2, [1, 3, 0, 5, 2, 4]),
        (HYBRID, 0b000111, 1, [1, 0, 2]),
        (HYBRID, 0b100001, 2, [0, 5]),
        ([core_record(0, 0b11), core_record(0, 0b11, group=1)], None, 2, [0, 64, 1, 65]),
    ],
)
def test_windows_uses_the_fastest_cores_that_it_may(monkeypatch, tmp_path, records, mask, threads, order):
    monkeypatch.setattr(cpus, "usable_cores", lambda _: cpus.windows_cores(b"".join(records), mask))
    assert (system.default_threads(tmp_path), system.pinning_order()) == (threads, order)
