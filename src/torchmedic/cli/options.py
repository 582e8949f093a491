"""The annotations that make a command's parameters into flags."""

from typing import Annotated, Any

import typer


def flag(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


def option(name: str, metavar: str, help: str, kind: Any = str) -> Any:
    """The annotation of a flag that may be left out."""
    return Annotated[kind | None, flag(name, metavar, help)]


def switch(name: str, help: str) -> Any:
    return Annotated[bool | None, typer.Option(name, help=help)]


Metric = Annotated[
    str | None,
    flag(
        "--metric",
        "NAME",
        "Judge a loss on real inputs by cosine, agreement, tokens, boxes, ranking or file.py:name.",
    ),
]
MinScore = Annotated[
    float | None, flag("--min-score", "SCORE", "The least score to accept; 1 is full agreement.")
]
