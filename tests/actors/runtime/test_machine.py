import os

import pytest

from actors.runtime.machine import Machine

GIB = 2**30


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, 16, 64 * GIB),
        ({"proc/self/cgroup": "0::/\n", "cpu.max": "max 100000", "memory.max": "max"}, 16, 64 * GIB),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "job/cpu.max": "350000 100000",
                "job/step/cpu.max": "max 100000",
                "job/memory.max": 8 * GIB,
                "job/memory.current": 3 * GIB,
                "job/memory.stat": f"anon 5\ninactive_file {GIB}\n",
            },
            3,
            6 * GIB,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/pod\n3:cpu,cpuacct:/pod\n",
                "cpu,cpuacct/cpu.cfs_quota_us": 50000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 2 * GIB,
                "memory/memory.usage_in_bytes": GIB,
            },
            1,
            GIB,
        ),
    ],
)
def test_affinity_and_control_groups_limit_the_machine(files, cores, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 64 * GIB}))
    for name, text in files.items():
        path = tmp_path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}")
    assert Machine.detect(tmp_path) == Machine(cores, memory)
