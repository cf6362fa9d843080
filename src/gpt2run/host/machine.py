"""The cores and memory that this process may use. /proc and cgroups are optional."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
MOST_THREADS = 16


def cpu_quota(root: Path = ROOT) -> float:
    """Cores that may be kept busy: the least of those allowed and every cgroup's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [float(allowed or 1)]
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def default_threads(root: Path = ROOT) -> int:
    """Rounded down, because a thread beyond the quota gets them all throttled."""
    return max(1, min(MOST_THREADS, int(cpu_quota(root))))


def memory_limit(root: Path = ROOT) -> int:
    """Bytes: the least of the machine's memory and every cgroup's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        words = _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def cpu_name(root: Path = ROOT) -> str:
    lines = (line.partition(":") for line in _text(root / "proc/cpuinfo").splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its parents, in version 1 or 2."""
    top = root / "sys/fs/cgroup"
    yield from (top, top / controller)  # a container sees its own group here
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (top / controllers / each for each in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def anonymous_memory() -> int:
    """This process's, without the pages of mapped files, which the kernel can take back."""
    import psutil

    memory = psutil.Process().memory_info()
    return memory.rss - int(getattr(memory, "shared", 0))


def return_freed_memory() -> None:
    """glibc keeps what is freed."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def on_cloud_run() -> bool:
    """Knative sets K_SERVICE too, but inside a cluster."""
    return "K_SERVICE" in os.environ and "KUBERNETES_SERVICE_HOST" not in os.environ


def on_a_platform() -> bool:
    """Cloud Run or Kubernetes, where instances come and go."""
    return "K_SERVICE" in os.environ or "KUBERNETES_SERVICE_HOST" in os.environ
