"""Commands that cannot be tuned, what ends a recording, and the command line around them."""

import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest
import torch

import torchmedic
from torchmedic.cli.user_command import _is_command
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.program import running
from torchmedic.engine.program.command import program_name
from torchmedic.report.assemble import view_of
from torchmedic.runtime.structure import structure_hash

SLEEPER = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(120)"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder that recordings go to."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    return folder


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_until_asleep():
    wait_until(lambda: Path("pid").exists() and Path("pid").read_text())


@pytest.fixture(autouse=True)
def limits_count_from_the_sleep(monkeypatch):
    """A short limit would otherwise race with the start of Python."""
    launch = running._launch

    def launch_and_wait(words, *others):
        process = launch(words, *others)
        if SLEEPER in words:
            wait_until_asleep()
        return process

    monkeypatch.setattr(running, "_launch", launch_and_wait)


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        (["no-such-program", "x"], {}, "cannot run 'no-such-program'"),
        (["sh", "-c", "true"], {}, "sh started no Python"),
        ([sys.executable, "-I", "-c", "pass"], {}, "without -I, -E or -S"),
        ([sys.executable, "-c", "pass"], {}, "ended without calling a PyTorch model"),
        ([sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"], {}, "ended by signal 9"),
        (["sh", "-c", "sleep 120"], {"record_for": 0.2}, "started no Python"),
        ([sys.executable, "-c", SLEEPER], {"record_for": 2}, "no PyTorch model in the .* of --rec"),
        ([sys.executable, "-c", SLEEPER], {"timeout": 2}, "did not end"),
        ([sys.executable, "-c", "import os; os.kill(os.getpid(), 15)"], {}, "was interrupted"),
        ([], {}, "a list of one or more words"),
        (["true"], {"data": "x.pt"}, "--data does not go with a command"),
        ("demo", {"record_for": 1}, "--record-for is for a command"),
    ],
)
def test_a_command_that_cannot_be_tuned_says_why(temporary, words, options, message):
    with pytest.raises(TorchmedicError, match=message):
        torchmedic.doctor(words, **options)
    assert not list(temporary.iterdir()) and not Path("torchmedic.toml").exists()
    assert not (Path("pid").exists() and psutil.pid_exists(int(Path("pid").read_text())))


def test_a_python_without_torchmedic_is_named(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("bare", symlinks=True)
    with pytest.raises(TorchmedicError, match=r"torchmedic is not installed for \S*bare"):
        torchmedic.check(["bare/bin/python", "-c", "pass"])


def test_the_commands_input_output_and_exit_status_pass_through(cli):
    script = "import sys; print(input(), sys.argv[1:]); sys.exit(7)"
    done = cli("bench", "--", sys.executable, "-c", script, "--json", "--debug", input="hello\n")
    assert (done.returncode, done.stdout) == (7, "hello ['--json', '--debug']\n")
    assert "failed with exit status 7" in done.stderr


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_recording_is_left_whatever_ends_the_run(temporary, ending):
    words = [sys.executable, "-m", "torchmedic", "doctor", "--", sys.executable, "-c", SLEEPER]
    restore = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(words, start_new_session=True, preexec_fn=restore) as doctor:
        wait_until_asleep()
        [folder] = temporary.iterdir()
        assert folder.stat().st_mode & 0o077 == 0
        (os.killpg if ending == signal.SIGKILL else os.kill)(doctor.pid, ending)
    wait_until(lambda: not list(temporary.iterdir()))
    if ending != signal.SIGKILL:
        assert not psutil.pid_exists(int(Path("pid").read_text()))


def test_one_word_after_the_dashes_is_a_target_unless_it_is_an_executable(monkeypatch):
    for name, content in {"serve": "#!/bin/sh", "demo": "#!/bin/sh", "saved": "PK"}.items():
        Path(name).write_text(content)
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    words = ["serve", "./serve", "demo", "./saved", "net.py:build", "hf:gpt2", "conv2d"]
    assert [word for word in words if _is_command([word])] == ["serve", "./serve"]


def test_a_target_after_the_dashes_stays_a_target(cli):
    done = cli("check", "--", "missing.py:build")
    assert done.returncode == 2 and "target file 'missing.py' does not exist" in done.stderr


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/usr/bin/python3 -u predict.py --token secret", "python3 predict.py"),
        ("python -m app.serve secret.py", "python -m app.serve"),
        ("./serve.sh secret", "./serve.sh"),
        ("python -c secret", "python -c"),
        ("env KEY=secret python predict.py", "env"),
    ],
)
def test_a_programs_name_leaves_out_its_arguments(command, name):
    assert program_name(command.split()) == name


def test_a_command_that_never_ends_is_stopped_after_the_budget():
    with pytest.raises(TorchmedicError, match="of --budget, and did not end"):
        torchmedic.check([sys.executable, "-c", SLEEPER], budget=2)


TINY = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).eval()
with torch.no_grad():
    for rows in 1, 2, 3:
        model(torch.randn(rows, 8) + 1234.5)
with open("runs.log", "a") as log:
    log.write("ran\\n")
"""
RECIPE = """
format = 2
[models.Sequential]
class = "Sequential"
knobs = {{ fuse = "on" }}
verified = {{ structure = "{structure}", inputs = ["9x8:float32"] }}
[models.Gone]
class = "Gone"
verified = {{ structure = "0" }}
"""


def test_check_tries_a_recipe_on_the_recorded_calls_and_names_a_part_that_it_could_not(temporary):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
    Path("recipe.toml").write_text(RECIPE.format(structure=structure_hash(model)))
    Path("tiny.py").write_text(TINY)
    command = [sys.executable, "tiny.py", "a secret"]
    with pytest.raises(TorchmedicError, match=r"\[models.Gone\] .* was not checked") as raised:
        torchmedic.check(command, recipe="recipe.toml", json="run.json", threads=1)
    run = raised.value.run
    [result] = run.results
    assert result.knobs["fuse"] == "on" and result.details["passed"]
    assert run.summary["inputs"] == ["1..3x8:float32"]
    assert run.summary["coverage"]["real_calls_checked"] == 3
    assert "still gives right results" in view_of(run).conclusion
    assert {probe["got"] for probe in result.details["probes"]} == {None}
    assert "secret" not in Path("run.json").read_text()
    assert Path("runs.log").read_text() == "ran\n"
    assert not list(temporary.glob("torchmedic-*"))
