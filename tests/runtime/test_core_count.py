"""The default thread count respects the CPU quota of every enclosing control group."""

import os

import pytest

from nnjit.support import cores


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(None, {}, 64, id="no control groups"),
        pytest.param("0::/", {"cpu.max": "max 100000"}, 64, id="v2 without a quota"),
        pytest.param("0::/", {"cpu.max": "250000 100000"}, 3, id="v2 in a container"),
        pytest.param("0::/", {"cpu.max": "1000 100000"}, 1, id="a fraction of a core"),
        pytest.param("0::/", {"cpu.max": "9900000 100000"}, 64, id="more than the affinity mask"),
        pytest.param("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2, id="v2 in a parent"),
        pytest.param("0::/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "200000 50000"}, 4, id="v2 nested"),
        pytest.param("0::/a", {"b/cpu.max": "100000 100000"}, 64, id="v2 in another group"),
        pytest.param(
            "5:cpuset:/x\n4:cpu,cpuacct:/a:b\n0::/",
            {"cpu/a:b/cpu.cfs_quota_us": "500000", "cpu/a:b/cpu.cfs_period_us": "100000"}
            | {"cpu/x/cpu.cfs_quota_us": "100000", "cpu/x/cpu.cfs_period_us": "100000"},
            5,
            id="v1 on a host",
        ),
        pytest.param(
            "4:cpu,cpuacct:/docker/abc",
            {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"},
            2,
            id="v1 in a container",
        ),
        pytest.param(
            "4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, id="v1 without a quota"
        ),
    ],
)
def test_quotas(membership, files, expected, tmp_path, monkeypatch):
    for name, text in ({"membership": membership} | files if membership else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cores, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert cores.count_usable_cores() == expected


@pytest.mark.parametrize(
    ("capacities", "usable_count", "expected"),
    [
        ([414] * 4 + [1024] * 4, 8, 4),
        ([600] * 4 + [1024] * 2, 6, 6),
        ([280] * 3 + [855] * 4 + [1024], 8, 5),
        ([414] * 4 + [1024] * 4, 3, 3),
        ([1024] * 4, 4, 4),
        ([1024, None], 2, 2),
    ],
)
def test_default_threads_leave_out_slow_cores(capacities, usable_count, expected, tmp_path, monkeypatch):
    for core, capacity in enumerate(capacities):
        (directory := tmp_path / f"cpu{core}").mkdir()
        if capacity:
            (directory / "cpu_capacity").write_text(f"{capacity}\n")
    monkeypatch.setattr(cores, "_CPU_ROOT", tmp_path)
    monkeypatch.setattr(cores, "_read_capacity", cores._read_capacity.__wrapped__)
    monkeypatch.setattr(cores, "count_usable_cores", lambda: usable_count)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(len(capacities))))
    assert cores.count_default_threads() == expected
