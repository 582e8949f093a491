"""A run file with one value changed or lost gives a report, or a message that names the file."""

import json
import random
from pathlib import Path

import pytest
import typer

from torchmedic.cli.others import compare, report
from torchmedic.core.errors import TorchmedicError

SAVED = sorted((Path(__file__).parents[1] / "data").glob("format*.json"))
LOST = object()
DAMAGE = [LOST, None, "text", "", -1, 0, 1e308, True, [], [None], {}, {"a": "b"}]
TRIES = 20


def places(value):
    """Each container with each of its keys. A long list counts as its first entries."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 3)):
            yield value, key
            yield from places(value[key])


def damaged_copy(path, seed):
    data, rng = json.loads(path.read_text()), random.Random(seed)
    holder, key = rng.choice(list(places(data)))
    holder[key] = rng.choice(DAMAGE)
    if holder[key] is LOST:
        del holder[key]
    Path("damaged.json").write_text(json.dumps(data))
    return Path("damaged.json")


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_damage_anywhere_is_never_taken_for_a_bug(path, capsys):
    for seed in range(TRIES):
        damaged = damaged_copy(path, seed)
        try:
            report(damaged, "markdown")
            assert capsys.readouterr().out
            if "doctor" in path.stem or "bench" in path.stem:  # The others have no times.
                compare(path, damaged, None, None, "markdown")
        except typer.Exit as done:
            assert done.exit_code == 0
        except TorchmedicError as error:
            assert "damaged.json" in error.message


def test_a_lost_part_of_the_summary_is_named(cli):
    data = json.loads(next(path for path in SAVED if "scan" in path.stem).read_text())
    del data["summary"]["shards"]
    Path("run.json").write_text(json.dumps(data))
    done = cli("report", "run.json")
    assert done.returncode == 2
    assert "run file 'run.json' is damaged" in done.stderr and "'shards'" in done.stderr
