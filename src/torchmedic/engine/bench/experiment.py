"""An experiment's file: the arguments of `bench`, in TOML."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.core.files import read_toml


def _shapes(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(text, str) for text in value)


def _plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_plain, value))
    return isinstance(value, str | int | float)


def _axes(table: Any) -> bool:
    return isinstance(table, dict) and all(map(_plain, table.values()))


_KEYS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "target": ("a model or an operator, in quotes", lambda value: isinstance(value, str)),
    "inputs": (
        'a list of shapes such as ["1x3x224x224"], or a list of such lists',
        lambda v: (
            isinstance(v, str) or _shapes(v) or (isinstance(v, list) and all(map(_shapes, v)))
        ),
    ),
    "train": ("true or false", lambda value: isinstance(value, bool)),
    "params": ("a table of values or lists of them", _axes),
    "vary": ("a table with a list of values for each knob", _axes),
}


def load_experiment(path: Path) -> dict[str, Any]:
    """A target's file is looked for beside the experiment."""
    data = read_toml(path, "experiment")
    for key, value in data.items():
        if key not in _KEYS:
            raise unknown(f"key in experiment '{path}':", key, _KEYS)
        wanted, test = _KEYS[key]
        if not test(value):
            raise TorchmedicError(f"{key} in experiment '{path}' must be {wanted}, not {value!r}")
    if "target" not in data:
        raise TorchmedicError(
            f"experiment '{path}' names no target", 'begin it with target = "net.py:build"'
        )
    target = data["target"].strip()
    file = target.rpartition(":")[0] or target
    beside = file.endswith(".py") or (path.parent / file).is_file()
    return data | {"target": str(path.parent / target) if beside else target}
