"""An experiment's file: the arguments of `bench`, in TOML."""

from pathlib import Path
from typing import Any

from torchmedic.catalog.recipe import FLAG, TEXT, Rule, check_table, list_of
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import read_toml


def _plain(value: Any) -> bool:
    return isinstance(value, str | int | float) or list_of(_plain)(value)


def _axes(table: Any) -> bool:
    return isinstance(table, dict) and all(map(_plain, table.values()))


_SHAPES = list_of(TEXT[1])
_KEYS: dict[str, Rule] = {
    "target": ("a model or an operator, in quotes", TEXT[1]),
    "inputs": (
        'a list of shapes such as ["1x3x224x224"], or a list of such lists',
        lambda value: isinstance(value, str) or _SHAPES(value) or list_of(_SHAPES)(value),
    ),
    "train": FLAG,
    "params": ("a table of values or lists of them", _axes),
    "vary": ("a table with a list of values for each knob", _axes),
}


def load_experiment(path: Path) -> dict[str, Any]:
    """A target's file is looked for beside the experiment."""
    data = read_toml(path, "experiment")
    check_table(data, _KEYS, f"experiment '{path}'")
    if "target" not in data:
        raise TorchmedicError(
            f"experiment '{path}' names no target", 'begin it with target = "net.py:build"'
        )
    target = data["target"].strip()
    file = target.rpartition(":")[0] or target
    beside = file.endswith(".py") or (path.parent / file).is_file()
    return data | {"target": str(path.parent / target) if beside else target}
