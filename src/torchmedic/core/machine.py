"""The machine and the environment that a measurement belongs to."""

import math
import os
import platform
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError

# Variables that change how torch or the allocator behaves. No others are recorded, since an
# environment may hold secrets.
_PREFIXES = (
    *("OMP_", "GOMP_", "KMP_"),
    *("MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "LRU_CACHE_", "ATEN_CPU_"),
    *("MALLOC_", "MIMALLOC_", "THP_MEM_", "LD_PRELOAD", "GLIBC_TUNABLES"),
)
_FEATURES = ("avx2", "avx512f", "avx512_bf16", "avx512_fp16", "amx_tile", "asimd", "sve", "bf16")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _cpuinfo() -> dict[str, str]:
    first = _read(Path("/proc/cpuinfo")).split("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_flags() -> list[str]:
    info = _cpuinfo()
    return (info.get("flags") or info.get("Features", "")).split()


def cpu_name() -> str:
    """The model with its vector features, since virtual machines give many CPUs one name."""
    info, flags = _cpuinfo(), cpu_flags()
    name = info.get("model name") or f"{platform.machine()} {info.get('CPU part', '')}".strip()
    features = [feature for feature in _FEATURES if feature in flags]
    return f"{name} ({', '.join(features)})" if features else name


def _cgroup_folders(controller: str, root: Path, membership: Path) -> list[Path]:
    """This process's cgroup and those above it, any of which may set the limit."""
    folders = []
    for line in _read(membership).splitlines():
        _, controllers, place = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(place.lstrip("/"))
            # Version 1 may list "cpuacct,cpu" for a folder called cpu,cpuacct, or just cpu.
            in_order = ",".join(sorted(controllers.split(",")))
            mounts = {root / name for name in (controllers, in_order, controllers and controller)}
            folders += [mount / part for mount in mounts for part in (relative, *relative.parents)]
    return folders


def cpu_quota(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float | None:
    """The cores' worth of time that cgroup v1 or v2 allows, or None."""
    quotas = []
    for folder in _cgroup_folders("cpu", root, membership):
        v1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        with suppress(ValueError):
            quota, period = map(int, (_read(folder / "cpu.max") or v1).split())
            quotas += [quota / period] if quota > 0 else []
    return min(quotas, default=None)


def memory_limit(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int | None:
    limits = [
        _read(folder / name).strip()
        for folder in _cgroup_folders("memory", root, membership)
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def available_memory() -> int:
    import psutil

    available = int(psutil.virtual_memory().available)
    return min(available, memory_limit() or available)


def affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    return max(1, math.floor(min(affinity(), cpu_quota() or math.inf)))


def hugepage_mode() -> str | None:
    """The kernel's transparent huge page mode: always, madvise or never."""
    modes = _read(Path("/sys/kernel/mm/transparent_hugepage/enabled"))
    return modes.partition("[")[2].partition("]")[0] or None


def require_posix(task: str) -> None:
    """Workers and `run` rest on process groups, signals, exec and inherited sockets."""
    if sys.platform == "win32":
        raise TorchmedicError(
            f"{task} needs Linux or macOS",
            "on Windows, use WSL; torchmedic.apply(), scan, report and compare work without it",
        )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe() -> dict[str, Any]:
    import psutil

    return {
        "host": platform.node(),
        "cpu": cpu_name(),
        "cores": os.cpu_count(),
        "affinity": affinity(),
        "cpu_quota": cpu_quota(),
        "memory": psutil.virtual_memory().total,
        "hugepages": hugepage_mode(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": _version("torch"),
        "torchmedic": _version("torchmedic"),
        "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_PREFIXES)},
    }
