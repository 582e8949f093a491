"""Which tables of a recipe found their model, in any process of the command that `run` started.

The processes add lines to one private file. Whoever reads it at the end removes it.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from torchmedic.core.bootstrap import MATCHES, say

# No table has this name. It is noted by each Python in which torchmedic watches for models.
WATCHING = ""


def begin(path: Path, recipe: str, tables: list[str]) -> None:
    path.write_text(json.dumps([recipe, tables]) + "\n", encoding="ascii")


def note(table: str, matched: bool = True) -> None:
    """Without `matched`: a model of the table's class was called, and has another structure."""
    # Outside `run` there is no file, and it goes early once every table has matched.
    with suppress(KeyError, OSError):
        descriptor = os.open(os.environ[MATCHES].partition(":")[2], os.O_WRONLY | os.O_APPEND)
        with os.fdopen(descriptor, "w", encoding="ascii") as file:
            file.write(json.dumps([table, matched]) + "\n")


def _read(path: Path) -> tuple[str, list[str], dict[str, bool]]:
    """The recipe, its tables, and whether each one that was noted has matched."""
    (recipe, tables), *notes = map(json.loads, path.read_text(encoding="ascii").split("\n")[:-1])
    found: dict[str, bool] = {}
    for table, matched in notes:
        found[table] = matched or found.get(table, False)
    return recipe, tables, found


def all_matched(path: Path) -> bool:
    _, tables, found = _read(path)
    return all(map(found.get, tables))


def conclude(path: Path) -> None:
    """Say on stderr which tables matched nothing, unless another process has concluded."""
    try:
        recipe, tables, found = _read(path)
        path.unlink()
    except (OSError, ValueError):
        return
    missing = [table for table in tables if not found.get(table)]
    # A Python in which torchmedic failed has given the true cause.
    if not missing or found.get(WATCHING) is False:
        return
    if not found:
        say(
            f"recipe '{recipe}' matched nothing: no Python that torchmedic reached imported torch\n"
            "hint: it cannot reach one that is started with -I, -E or -S, or a new PYTHONPATH"
        )
        return
    causes = [
        f"the program's {table} has other layers, shapes or dtypes than the one that was tuned"
        if table in found
        else f"no {table} was seen being called"
        for table in missing
    ]
    extent = "nothing" if missing == tables else "only some of its models"
    say(
        f"recipe '{recipe}' matched {extent}: {'; '.join(causes)}\n"
        "hint: make a recipe for this program with: torchmedic doctor -- COMMAND"
    )
