"""What the NVIDIA driver says of this machine's cards, asked without TensorFlow."""

import ctypes
import importlib.util
from dataclasses import dataclass
from pathlib import Path

DRIVER_LIBRARY = "libcuda.so.1"
CUDA_MAJOR = 12  # that TensorFlow 2.22 is built with


@dataclass(frozen=True)
class NvidiaCard:
    name: str  # the driver adds the profile for a MIG slice: `NVIDIA A100-SXM4-40GB MIG 2g.10gb`
    memory_bytes: int
    capability: tuple[int, int]

    @property
    def title(self) -> str:
        whole, _, profile = self.name.partition(" MIG ")
        return f"a {profile} slice of {whole}" if profile else whole


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None if there is no driver."""
    driver, version = _driver(), ctypes.c_int()
    if not driver or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def cards() -> list[NvidiaCard]:
    """Those that this process may use. Do not call this before a fork."""
    driver, count = _driver(), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for ordinal in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        failed = (
            driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), 75, device)
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)
        )
        if not failed:
            found.append(NvidiaCard(name.value.decode(), memory.value, (major.value, minor.value)))
    return found


def has_runtime() -> bool:
    """Whether CUDA's own libraries are installed, from pip or on the system, beside the driver."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec and spec.submodule_search_locations
    if any(Path(folder, "cuda_runtime").is_dir() for folder in folders or ()):
        return True
    try:
        ctypes.CDLL(f"libcudart.so.{CUDA_MAJOR}")
    except OSError:
        return False
    return True
