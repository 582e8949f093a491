"""Which tables of a recipe found their model, in any process of the command that `run` started.

The processes add lines to one private file. Whoever reads it at the end removes it.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

VARIABLE = "TORCHMEDIC_MATCHES"


def note(table: str, matched: bool = True) -> None:
    """Without `matched`: a model of the table's class was called, and has another structure."""
    # Outside `run` there is no file, and it goes early once every table has matched.
    with suppress(KeyError, OSError):
        descriptor = os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND)
        with os.fdopen(descriptor, "w", encoding="ascii") as file:
            file.write(json.dumps([table, matched]) + "\n")


def read(path: Path) -> dict[str, bool]:
    """Whether each table that was noted has matched."""
    found: dict[str, bool] = {}
    for line in path.read_text(encoding="ascii").split("\n")[:-1]:
        table, matched = json.loads(line)
        found[table] = matched or found.get(table, False)
    return found


def conclude(path: Path, recipe: str, tables: list[str]) -> None:
    """Say on stderr which tables matched nothing, unless another process has concluded."""
    try:
        found = read(path)
        path.unlink()
    except OSError:
        return
    missing = [table for table in tables if not found.get(table)]
    if not missing:
        return
    causes = [
        f"the program's {table} has other layers, shapes or dtypes than the one that was tuned"
        if table in found
        else f"no {table} was seen being called"
        for table in missing
    ]
    extent = "nothing" if missing == tables else "only some of its models"
    print(
        f"torchmedic: recipe '{recipe}' matched {extent}: {'; '.join(causes)}\n"
        "hint: make a recipe for this program with: torchmedic doctor -- COMMAND",
        file=sys.stderr,
        flush=True,
    )
