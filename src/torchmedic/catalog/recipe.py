"""The recipe file: knob values, what was verified, and per-layer hints and exceptions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchmedic.catalog.knobs import parse_knobs
from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.core.files import check_writable, read_toml, write_text
from torchmedic.core.records import Variant
from torchmedic.core.shapes import parse_input

FORMAT = 2
_HEADER = "# Written by torchmedic doctor. Use it with torchmedic.apply() and torchmedic run.\n"

Rule = tuple[str, Callable[[Any], bool]]


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _one_of(*choices: str) -> Rule:
    return " or ".join(f'"{choice}"' for choice in choices), lambda value: value in choices


_TEXT: Rule = ("text", lambda value: isinstance(value, str))
_NUMBER: Rule = ("a number", lambda value: type(value) in (int, float))
_FLAG: Rule = ("true or false", lambda value: isinstance(value, bool))
_TABLE: Rule = ("a table", lambda value: isinstance(value, dict))
_SIZES = _list_of(lambda size: type(size) is int and size > 0)
_ORDERS = _list_of(
    lambda order: _list_of(lambda d: type(d) is int)(order) and set(order) == set(range(len(order)))
)

_PLACE = _list_of(lambda index: type(index) is int and index >= 0)
_TIED = _list_of(_list_of(lambda place: _PLACE(place) and len(place) == 2))

_TOP = {"format": _NUMBER, "knobs": _TABLE, "verified": _TABLE, "layers": _TABLE}
_VERIFIED: dict[str, Rule] = {
    "cpu": _TEXT,
    "torch": _TEXT,
    "structure": _TEXT,
    "inputs": ("a list of shapes", _list_of(_TEXT[1])),
    "tied": ("a list of groups of [input, dimension]", _TIED),
    "speedup": _NUMBER,
    "low": _NUMBER,
    "high": _NUMBER,
    "error": _NUMBER,
    "workers": _NUMBER,
}
_LAYER: dict[str, Rule] = {
    "shape": ("a list of sizes", _SIZES),
    # Which kernels there are depends on the machine, so `apply` judges the name.
    "kernel": _TEXT,
    "rewrite": _FLAG,
    "trace": _FLAG,
    "output": _one_of("contiguous"),
    "output_order": ("a list of dimension orders", _ORDERS),
}
_LAYER_IN_FORMAT_1 = _LAYER | {
    "kernel": _one_of("onednn", "torch", "conv", "winograd2", "winograd4")
}


@dataclass(frozen=True)
class Recipe:
    variant: Variant = field(default_factory=Variant)
    verified: dict[str, Any] = field(default_factory=dict)
    # From format 2 on, the hash in `structure` covers the parameters' dtypes.
    format: int = FORMAT


def _check_table(table: Any, rules: dict[str, Rule], where: str) -> None:
    if not isinstance(table, dict):
        raise TorchmedicError(f"{where} must be a table, not {table!r}")
    for key, value in table.items():
        if key not in rules:
            raise unknown(f"key in {where}:", key, rules)
        wanted, test = rules[key]
        if not test(value):
            raise TorchmedicError(f"{key} in {where} must be {wanted}, not {value!r}")


def _check_inputs(verified: dict[str, Any]) -> None:
    specs = [parse_input(text, "inputs") for text in verified.get("inputs", [])]
    for group in verified.get("tied", []):
        for index, dim in group:
            if index >= len(specs) or dim >= len(specs[index].dims):
                raise TorchmedicError(
                    f"tied in [verified] names dimension {dim} of input {index}, "
                    "which inputs does not have"
                )


def load_recipe(path: Path) -> Recipe:
    data = read_toml(path, "recipe")
    try:
        if type(data.get("format")) is int and data["format"] > FORMAT:
            raise TorchmedicError(
                f"it has format {data['format']}, and this version reads up to {FORMAT}",
                "upgrade torchmedic",
            )
        _check_table(data, _TOP, "the file")
        if data.get("format") not in range(1, FORMAT + 1):
            raise TorchmedicError(
                f"it lacks the line format = {FORMAT}", "torchmedic doctor writes recipes"
            )
        version = int(data["format"])
        verified, layers = data.get("verified", {}), data.get("layers", {})
        _check_table(verified, _VERIFIED, "[verified]")
        _check_inputs(verified)
        for name, table in layers.items():
            rules = _LAYER_IN_FORMAT_1 if version == 1 else _LAYER
            _check_table(table, rules, f'[layers."{name}"]')
        knobs = parse_knobs(data.get("knobs", {}), in_recipe=True)
        return Recipe(Variant(knobs, layers), verified, version)
    except TorchmedicError as error:
        raise TorchmedicError(f"recipe '{path}': {error.message}", error.hint) from None


def check_replaceable(path: Path) -> None:
    """The doctor replaces no file but an earlier recipe."""
    check_writable(path, "--recipe")
    if path.exists():
        try:
            load_recipe(path)
        except TorchmedicError as error:
            raise TorchmedicError(
                f"--recipe '{path}' exists and would be lost, for it is not a recipe that this "
                f"version reads ({error.message})",
                "move it away, or give another --recipe FILE",
            ) from None


def save_recipe(recipe: Recipe, path: Path) -> None:
    import tomli_w

    data = {"format": recipe.format, "knobs": recipe.variant.knobs, "verified": recipe.verified}
    if recipe.variant.layers:
        data["layers"] = recipe.variant.layers
    lines = tomli_w.dumps(data, indent=0)
    # One line a list keeps a model's shape hints readable. Strings hold no raw line break.
    compact = lines.replace("[\n", "[").replace(",\n]", "]").replace(",\n", ", ")
    check_replaceable(path)
    write_text(path, _HEADER + compact)
