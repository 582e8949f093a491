"""The recipe file: knob values, what was verified, and per-layer hints and exceptions.

A program's recipe has these once for each of its models, and its process settings at the top.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchmedic.catalog.knobs import get_knob, parse_knobs
from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.catalog.knobs.precision import PRECISIONS
from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.core.files import check_writable, keep_copy, read_text, read_toml, write_text
from torchmedic.records.recipe import FIRST_FORMAT_WITH_DEFAULTS, FORMAT
from torchmedic.records.recipe import ModelRecipe as ModelRecipe
from torchmedic.records.recipe import Recipe as Recipe
from torchmedic.records.run import Knobs, Variant
from torchmedic.workloads.shapes import parse_input

_HEADER = (
    "# Written by torchmedic doctor. Use it with torchmedic.apply() and torchmedic run.\n"
    "# A knob that is not named here is as under plain torchmedic run.\n"
)

Rule = tuple[str, Callable[[Any], bool]]


def list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _one_of(*choices: str) -> Rule:
    return " or ".join(f'"{choice}"' for choice in choices), lambda value: value in choices


TEXT: Rule = ("text", lambda value: isinstance(value, str))
_NUMBER: Rule = ("a number", lambda value: type(value) in (int, float))
FLAG: Rule = ("true or false", lambda value: isinstance(value, bool))
_TABLE: Rule = ("a table", lambda value: isinstance(value, dict))
_SIZES = list_of(lambda size: type(size) is int and size > 0)
_ORDERS = list_of(
    lambda order: list_of(lambda d: type(d) is int)(order) and set(order) == set(range(len(order)))
)

_PLACE = list_of(lambda index: type(index) is int and index >= 0)
_TIED = list_of(list_of(lambda place: _PLACE(place) and len(place) == 2))

_METHODS: Rule = ("a list of method names", list_of(TEXT[1]))

_SETTINGS = {"knobs": _TABLE, "verified": _TABLE, "layers": _TABLE}
_TOP = {"format": _NUMBER, **_SETTINGS, "models": _TABLE}
_MODEL = {"class": TEXT, "calls": _METHODS, **_SETTINGS}
_VERIFIED: dict[str, Rule] = {
    "cpu": TEXT,
    "torch": TEXT,
    "structure": TEXT,
    "inputs": ("a list of shapes", list_of(TEXT[1])),
    "calls": _METHODS,
    "tied": ("a list of groups of [input, dimension]", _TIED),
    "speedup": _NUMBER,
    "low": _NUMBER,
    "high": _NUMBER,
    "error": _NUMBER,
    "workers": _NUMBER,
    "metric": TEXT,
    "min_score": _NUMBER,
    "score": _NUMBER,
    "samples": _NUMBER,
    "weights": TEXT,
    "callers": _NUMBER,
    "train": FLAG,
}
_LAYER: dict[str, Rule] = {
    "shape": ("a list of sizes", _SIZES),
    # Which kernels there are depends on the machine, so `apply` judges the name.
    "kernel": TEXT,
    "precision": _one_of(*PRECISIONS),
    "rewrite": FLAG,
    "trace": FLAG,
    "output": _one_of("contiguous"),
    "output_order": ("a list of dimension orders", _ORDERS),
}


def check_table(table: Any, rules: dict[str, Rule], where: str) -> None:
    if not isinstance(table, dict):
        raise TorchmedicError(f"{where} must be a table, not {table!r}")
    for key, value in table.items():
        if key not in rules:
            raise unknown(f"key in {where}:", key, rules)
        wanted, test = rules[key]
        if not test(value):
            raise TorchmedicError(f"{key} in {where} must be {wanted}, not {value!r}")


def _check_inputs(verified: dict[str, Any], where: str) -> None:
    specs = [parse_input(text, "inputs") for text in verified.get("inputs", [])]
    for group in verified.get("tied", []):
        for index, dim in group:
            if index >= len(specs) or dim >= len(specs[index].dims):
                raise TorchmedicError(
                    f"tied in {where} names dimension {dim} of input {index}, "
                    "which inputs does not have"
                )


def _implied(knobs: Knobs, verified: dict[str, Any], version: int) -> Knobs:
    """What a model's table means without saying it. Training and runtimes take no graph."""
    takes_graphs = not verified.get("train") and knobs.get("runtime", "eager") == "eager"
    return DEFAULTS if takes_graphs and version >= FIRST_FORMAT_WITH_DEFAULTS else {}


def _read_settings(
    data: dict[str, Any], version: int, prefix: str = ""
) -> tuple[Variant, dict[str, Any]]:
    verified, layers = data.get("verified", {}), data.get("layers", {})
    check_table(verified, _VERIFIED, f"[{prefix}verified]")
    _check_inputs(verified, f"[{prefix}verified]")
    for name, table in layers.items():
        check_table(table, _LAYER, f'[{prefix}layers."{name}"]')
    knobs = parse_knobs(data.get("knobs", {}), in_recipe=True)
    implied = {} if data.get("models") else _implied(knobs, verified, version)
    turned_off = [name for name in implied if knobs.get(name) == get_knob(name).default]
    return Variant(implied | knobs, layers).without(*turned_off), verified


def _read_model(name: str, table: Any, version: int) -> ModelRecipe:
    check_table(table, _MODEL, f"[models.{name}]")
    variant, verified = _read_settings(table, version, f"models.{name}.")
    if "class" not in table or "structure" not in verified:
        raise TorchmedicError(
            f"[models.{name}] needs a class, and [models.{name}.verified] a structure",
            "torchmedic doctor -- COMMAND writes both",
        )
    for knob in variant.knobs:
        if get_knob(knob).process:
            raise TorchmedicError(
                f"{knob} in [models.{name}.knobs] is a setting of the whole process",
                "move it to [knobs]",
            )
    return ModelRecipe(table["class"], tuple(table.get("calls", ["forward"])), variant, verified)


def _check_program(recipe: Recipe) -> None:
    if recipe.format == 1:
        raise TorchmedicError(f"[models] needs the line format = {FORMAT}")
    misplaced = [
        f"{knob} in [knobs]" for knob in recipe.variant.knobs if not get_knob(knob).process
    ]
    if recipe.variant.layers:
        misplaced.append("[layers]")
    if misplaced:
        raise TorchmedicError(
            f"{misplaced[0]} does not say which model it is for",
            f"move it under [models.{next(iter(recipe.models))}]",
        )
    for name, model in recipe.models.items():
        first = recipe.find(model.class_name, model.verified["structure"])
        if first != name:
            raise TorchmedicError(
                f"[models.{first}] and [models.{name}] name the same class and structure",
                "remove one of them",
            )


def load_recipe(path: Path) -> Recipe:
    data = read_toml(path, "recipe")
    try:
        if type(data.get("format")) is int and data["format"] > FORMAT:
            raise TorchmedicError(
                f"it has format {data['format']}, and this version reads up to {FORMAT}",
                "upgrade torchmedic",
            )
        check_table(data, _TOP, "the file")
        if data.get("format") not in range(1, FORMAT + 1):
            raise TorchmedicError(
                f"it lacks the line format = {FORMAT}", "torchmedic doctor writes recipes"
            )
        version = int(data["format"])
        tables = data.get("models", {})
        models = {name: _read_model(name, table, version) for name, table in tables.items()}
        recipe = Recipe(*_read_settings(data, version), version, models)
        if models:
            _check_program(recipe)
        return recipe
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


def _settings_tables(recipe: Recipe | ModelRecipe, version: int) -> dict[str, Any]:
    is_program = isinstance(recipe, Recipe) and recipe.models
    implied = {} if is_program else _implied(recipe.variant.knobs, recipe.verified, version)
    knobs = {name: get_knob(name).default for name in implied} | recipe.variant.knobs
    said = {name: value for name, value in knobs.items() if implied.get(name) != value}
    tables: dict[str, Any] = {"knobs": said, "verified": recipe.verified}
    if recipe.variant.layers:
        tables["layers"] = recipe.variant.layers
    return tables


def _with_checksum(text: str) -> str:
    """The first line tells the doctor's own output from a file that someone has edited."""
    checksum = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]
    return f"# Checksum {checksum}. Once you edit this file, the doctor keeps a copy.\n{text}"


def _is_unedited(path: Path) -> bool:
    text = read_text(path, "recipe")
    return text == _with_checksum(text.partition("\n")[2])


def save_recipe(recipe: Recipe, path: Path) -> Path | None:
    """Gives the copy of the file that it replaces, unless that was its own unedited output."""
    import tomli_w

    data = {"format": recipe.format} | _settings_tables(recipe, recipe.format)
    if recipe.models:
        data["models"] = {
            name: {"class": model.class_name, "calls": list(model.calls)}
            | _settings_tables(model, recipe.format)
            for name, model in recipe.models.items()
        }
    lines = tomli_w.dumps(data, indent=0)
    # One line a list keeps the file short. Strings hold no raw line break.
    compact = lines.replace("[\n", "[").replace(",\n]", "]").replace(",\n", ", ")
    check_replaceable(path)
    copy = keep_copy(path) if path.exists() and not _is_unedited(path) else None
    write_text(path, _with_checksum(_HEADER + compact))
    return copy
