import os

import pytest

from gpt2run.host import machine

V1 = "4:memory:/pod/app\n1:cpu,cpuacct:/pod/app\n"


@pytest.mark.parametrize(
    ("membership", "files", "threads", "memory"),
    [
        ("0::/\n", {"cpu.max": "250000 100000", "memory.max": "1000"}, 2, 1000),
        ("0::/a/b\n", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1, None),
        ("0::/a/b\n", {"a/memory.max": "500", "a/b/memory.max": "max"}, 8, 500),
        (V1, {"memory/pod/memory.limit_in_bytes": "700"}, 8, 700),
        (V1, {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3, None),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, None),
        (None, {}, 8, None),
    ],
)
def test_limits_come_from_any_cgroup_or_none(
    tmp_path, monkeypatch, membership, files, threads, memory
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (paths | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.default_threads(tmp_path) == threads
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert machine.memory_limit(tmp_path) == (memory or physical)
