"""How much a lossy variant may lose: `--tolerance`, or `--metric` with `--min-score`."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torchmedic.catalog.knobs import LOSSY
from torchmedic.catalog.metrics import USER_FORM, all_metrics, get_metric, is_users_own
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import existing_file
from torchmedic.core.units import MIB
from torchmedic.records.scores import MinScore, is_default_tolerance

_LARGEST_SOURCE = 16 * MIB


def parse_loss(tolerance: float, metric: str | None, min_score: float | None) -> MinScore | None:
    """None where the tolerance decides."""
    if not 0 < tolerance < 1:
        raise TorchmedicError(f"--tolerance {tolerance} is out of range", "give between 0 and 1")
    if metric is None and min_score is None:
        return None
    if not is_default_tolerance(tolerance):
        raise TorchmedicError(
            "--tolerance and --metric with --min-score both say how much may be lost",
            "give one or the other",
        )
    if metric is None:
        names = ", ".join([*all_metrics(), USER_FORM])
        raise TorchmedicError("--min-score needs a --metric", f"choose from {names}")
    name = _checked_metric(metric)
    if min_score is None:
        raise TorchmedicError(
            f"--metric {name} needs a --min-score",
            "add the least score that you accept, such as --min-score 0.99; 1 is full agreement",
        )
    is_number = isinstance(min_score, int | float) and math.isfinite(min_score)
    # The user's own function may have any scale.
    if not is_number or not (is_users_own(name) or 0 < min_score <= 1):
        raise TorchmedicError(
            f"--min-score {min_score!r} is out of range",
            "give more than 0 and at most 1, such as 0.99 for 99%",
        )
    return MinScore(name, float(min_score))


def _checked_metric(metric: object) -> str:
    if not isinstance(metric, str):
        raise TorchmedicError(
            f"the metric is a {type(metric).__name__}, and workers need a name to import",
            f'put the function in a file, and give metric="{USER_FORM}"',
        )
    name = metric.strip()
    if name.endswith((".py", ":")):
        raise TorchmedicError(
            f"--metric {name} names no function in the file",
            f"add its name, such as {name.removesuffix(':')}:score",
        )
    if not is_users_own(name):
        return get_metric(name.lower()).name
    source = name.rpartition(":")[0]
    if source.endswith(".py"):
        existing_file(Path(source), "--metric file", _LARGEST_SOURCE)
    return name


def require_something_to_score(
    least: MinScore, allow: Collection[str], cluster: str | None
) -> None:
    """The doctor's other flags must leave the metric something to judge."""
    if not set(allow) & set(LOSSY):
        raise TorchmedicError(
            "--metric judges lossy variants, and none is allowed", "add --allow lossy"
        )
    if cluster and is_users_own(least.metric):
        raise TorchmedicError(
            f"--metric {least.metric} is not sent to the hosts of a --cluster",
            "run the doctor on the host itself",
        )


def require_own_file(least: MinScore, command: Collection[str]) -> None:
    """Each worker imports the function's file, and a recorded script must run only once."""
    source = least.metric.rpartition(":")[0]
    scripts = {Path(word).resolve() for word in command if word.endswith(".py")}
    if source and Path(source).resolve() in scripts:
        raise TorchmedicError(
            f"--metric {least.metric} is in the program itself, which importing would run again",
            "move the function to a file of its own",
        )


def loss_of_recipe(
    verified: dict[str, Any], tolerance: float, metric: str | None, min_score: float | None
) -> MinScore | None:
    """For `check`: the flags, and for what they leave out, what the recipe was held to."""
    stated = verified.get("metric")
    if stated and is_default_tolerance(tolerance):
        if metric is None and is_users_own(stated):
            raise TorchmedicError(
                f"the recipe was scored by the function {stated}, and a recipe never runs code",
                f"if you trust it, add --metric {stated}",
            )
        if min_score is None and metric in (None, stated):
            min_score = verified.get("min_score")
        metric = metric or stated
    return parse_loss(tolerance, metric, min_score)
