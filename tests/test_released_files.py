"""Every command that reads a recipe or a run, on files that the releases themselves wrote.

Each folder of data/released is named for a release's commit. Never edit or replace its files. In
the runs, only the host's name and the machine's folders were taken out.
"""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fakes import FakeLauncher
from made_up import doctor, machine

import torchmedic
from torchmedic.cli.app import run_command
from torchmedic.kernels.native import library
from torchmedic.records.runfile import load_run, to_data

RELEASED = Path(__file__).parent / "data" / "released"
NET = RELEASED / "net.py"
PROGRAM = [sys.executable, str(NET)]


def each(name, pattern):
    paths = sorted(RELEASED.glob(pattern))
    return pytest.mark.parametrize(name, paths, ids=[f"{p.parent.name}/{p.name}" for p in paths])


@each("recipe", "*/*.toml")
@pytest.mark.filterwarnings("ignore:torchmedic")  # It names the CPU that it was measured on.
def test_apply_takes_a_released_recipe(recipe):
    model, images = runpy.run_path(str(NET))["build"]()
    with torch.no_grad():
        expected = model(images)
        torch.testing.assert_close(torchmedic.apply(model, recipe)(images), expected)
    with pytest.raises(torchmedic.TorchmedicError):
        torchmedic.apply(model[:-1], recipe)


@each("recipe", "*/*.toml")
@pytest.mark.parametrize("target", [f"{NET}:build", PROGRAM], ids=["model", "program"])
def test_check_takes_a_released_recipe(recipe, target):
    if "native" in recipe.read_text() and not library.is_available():
        pytest.skip("needs the native kernels")
    run = torchmedic.check(target, recipe=recipe)
    [result] = run.results
    assert (result.status, result.knobs["fuse"], run.findings) == ("ok", "on", [])


@each("recipe", "*/*.toml")
def test_check_refuses_a_released_recipe_for_another_model(recipe):
    with pytest.raises(torchmedic.TorchmedicError, match=r"other modules|no table"):
        torchmedic.check("demo", recipe=recipe)


@pytest.fixture(scope="module")
def plain_output():
    return subprocess.run(PROGRAM, capture_output=True, text=True, check=True).stdout


@each("recipe", "*/*.toml")
def test_run_takes_a_released_recipe(recipe, cli, plain_output):
    done = cli("run", recipe, "--", *PROGRAM)
    assert (done.returncode, done.stdout) == (0, plain_output)


@each("recipe", "*/*.toml")
def test_the_doctor_replaces_a_released_recipe_and_keeps_it(recipe):
    shutil.copy(recipe, "recipe.toml")
    doctor(FakeLauncher(machine()))
    assert Path("recipe.backup-1.toml").read_bytes() == recipe.read_bytes()


def exit_status(*words):
    try:
        run_command([str(word) for word in words])
    except SystemExit as stop:
        return stop.code or 0
    return 0


@each("run", "*/*.json")
def test_report_shows_a_released_run_whole(run, capsys):
    saved = json.loads(run.read_text())
    assert to_data(load_run(run))["summary"].keys() >= saved["summary"].keys()
    for format in "terminal", "html", "markdown", "csv":
        assert exit_status("report", run, "--verbose", "--format", format) == 0
        assert saved["summary"]["target"].split()[-1] in capsys.readouterr().out or format == "csv"


@each("run", "*/[db]*.json")
def test_compare_passes_a_released_run_against_itself(run):
    assert exit_status("compare", run, run) == 0


def test_compare_takes_runs_of_two_releases(capsys):
    assert exit_status("compare", *sorted(RELEASED.glob("*/doctor.json"))) in (0, 1)
    assert "net.py:build" in capsys.readouterr().out
