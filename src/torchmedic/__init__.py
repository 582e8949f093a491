"""Makes a PyTorch program faster on a CPU, and checks that its answers stay the same.

The names in `__all__` are the whole public interface; every submodule is private. They load on
first use, so that the command line and the measuring functions never import torch.
"""

# Every Python under `torchmedic run` imports this file, and `typing` would slow its start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from torchmedic.commands.bench import bench
    from torchmedic.commands.check import check
    from torchmedic.commands.doctor import doctor
    from torchmedic.core.errors import TorchmedicError
    from torchmedic.runtime.apply import apply
    from torchmedic.runtime.denormals import flush_denormals
    from torchmedic.runtime.optimize import optimize, stats
    from torchmedic.worker.verify.equivalent import assert_equivalent

__all__ = [
    "TorchmedicError",
    "apply",
    "assert_equivalent",
    "bench",
    "check",
    "doctor",
    "flush_denormals",
    "optimize",
    "stats",
]

_HOMES = {
    "TorchmedicError": "core.errors",
    "apply": "runtime.apply",
    "assert_equivalent": "worker.verify.equivalent",
    "bench": "commands.bench",
    "check": "commands.check",
    "doctor": "commands.doctor",
    "flush_denormals": "runtime.denormals",
    "optimize": "runtime.optimize",
    "stats": "runtime.optimize",
}


def __getattr__(name: str) -> "Any":
    import importlib

    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def load_ipython_extension(shell: object) -> None:
    """`%load_ext torchmedic`"""
    __getattr__("optimize")()
