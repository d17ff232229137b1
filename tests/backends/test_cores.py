import sys

import pytest

from harness.system.machine import cpu_quotas, performance_cores, thread_count, usable_cores


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"": "0::/a/b", "a/cpu.max": "150000 100000\n", "a/b/cpu.max": "max 100000\n"}, [1.5]),
        ({"": "0::/host/path", "cpu.max": "50000 100000\n"}, [0.5]),
        (
            {
                "": "5:memory:/a\n4:cpu,cpuacct:/a",
                "cpu,cpuacct/a/cpu.cfs_quota_us": "300000\n",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000\n",
                "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            [3],
        ),
        ({}, []),
    ],
    ids=["version 2", "a container", "version 1", "no cgroups"],
)
def test_quotas_are_read_from_every_enclosing_group(tmp_path, files, expected):
    for name, text in files.items():
        path = tmp_path / (f"sys/fs/cgroup/{name}" if name else "proc/self/cgroup")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert list(cpu_quotas(tmp_path)) == expected


def test_threads_are_capped_by_the_cores_and_by_a_quota(monkeypatch):
    assert thread_count(10_000) == thread_count(None) == usable_cores()
    monkeypatch.setattr("harness.system.machine.cpu_quotas", lambda: [0.3])
    assert thread_count(16) == 1
    monkeypatch.setattr("harness.system.machine.cpu_quotas", lambda: [1.5])
    assert thread_count(None) == 1


def per_core(name, values):
    return {f"system/cpu/cpu{core}/{name}": value for core, value in enumerate(values)}


SIBLINGS = "topology/thread_siblings_list"
HYBRID = per_core(SIBLINGS, ["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7]) | {"cpu_atom/cpus": "4-6,7"}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's files")
@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (per_core(SIBLINGS, ["0,4", "1,5", "2,6", "3,7"] * 2), range(8), 4),
        (HYBRID, range(8), 2),
        (HYBRID, [5, 6, 7], 3),
        (per_core("cpu_capacity", [380] * 4 + [870] * 3 + [1024]), range(8), 4),
        ({"cpu_atom/cpus": ""}, range(8), 8),
    ],
    ids=["hyperthreads", "Intel hybrid", "only efficiency cores", "big.LITTLE", "no topology"],
)
def test_performance_cores_are_counted(tmp_path, monkeypatch, files, allowed, expected):
    for name, text in files.items():
        path = tmp_path / "sys/devices" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    monkeypatch.setattr("harness.system.machine.allowed_cores", lambda: set(allowed))
    assert performance_cores(tmp_path) == expected
