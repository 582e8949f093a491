"""The packages that only measuring needs, which the plain install leaves out."""

from importlib.util import find_spec

from torchmedic.core.errors import TorchmedicError

# Of the extra `doctor`. memray is in it too, but not on every system, so it may be missing.
_DOCTOR_MODULES = ("scipy", "matplotlib", "PIL", "safetensors", "cloudpickle")


def require_doctor_extra() -> None:
    if missing := [name for name in _DOCTOR_MODULES if find_spec(name) is None]:
        raise TorchmedicError(
            f"this command needs packages that the plain install leaves out: {', '.join(missing)}",
            'pip install "torchmedic[doctor]"',
        )
