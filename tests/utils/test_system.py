import os

import pytest

import nspeed
from nspeed.utils import system
from support.systems import linux_only

V1, V2 = "sys/fs/cgroup/cpu/", "sys/fs/cgroup/"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}, 4),
        ({"sys/devices/cpu_atom/cpus": "3-6,7"}, 3),
        ({"sys/devices/cpu_atom/cpus": "0-15"}, 8),
        ({f"sys/devices/system/cpu/cpu{i}/cpu_capacity": str([446, 871, 1024][i // 3]) for i in range(8)}, 5),
        ({"proc/self/cgroup": "0::/", V2 + "cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", V2 + "cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", V2 + "cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", V2 + "a/cpu.max": "300000 100000", V2 + "a/b/cpu.max": "max 100000"}, 3),
        (
            {"proc/self/cgroup": "4:cpu,cpuacct:/x", V1 + "cpu.cfs_quota_us": "5000", V1 + "cpu.cfs_period_us": "1000"},
            5,
        ),
        ({"proc/self/cgroup": "4:cpu:/", V1 + "cpu.cfs_quota_us": "-1", V1 + "cpu.cfs_period_us": "1000"}, 8),
    ],
)
@linux_only
def test_default_threads_are_physical_cores_within_the_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.default_threads(tmp_path) == expected


def test_an_unknown_instruction_set_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("NSPEED_ISA", "mmx")
    with pytest.raises(nspeed.OptionError, match=r"'mmx'.*scalar"):
        system.chosen_isa()
