"""Nothing is lost: neither an earlier run's files, nor another command's, nor a late report."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from fakes import FakeLauncher
from made_up import machine

from torchmedic import TorchmedicError, doctor
from torchmedic.cli.main import main
from torchmedic.commands import outputs
from torchmedic.core.units import MIB
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.observation import Observation
from torchmedic.records.protocol.load import InspectModel
from torchmedic.records.protocol.measure import TimeBlock
from torchmedic.records.protocol.profile import Observe, Profile

LEAKING = Observation(
    seconds=0.01, kept={"module": "head", "attribute": "history", "per_request": MIB, "calls": 40}
)


@pytest.fixture
def launcher(monkeypatch):
    """Commands get fake workers, on which fusion doubles the speed."""
    fake = FakeLauncher(machine(graph=("on", 2)))

    def session(command, settings):
        return Session(command, settings, fake, lambda: fake.now)

    monkeypatch.setattr(outputs, "Session", session)
    return fake


@pytest.fixture
def run_main(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["torchmedic", *words])
        monkeypatch.setattr("signal.signal", lambda *handler: None)
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def refuse(worker, **fields):
    raise Failure("failed", "no such function", {"explained": True})


def test_a_run_that_measured_nothing_replaces_nothing(launcher):
    files = {"json": "good.json", "html": "good.html", "recipe": "good.toml"}
    doctor("demo", **files)
    saved = {name: Path(name).read_bytes() for name in files.values()}
    launcher.answers[InspectModel] = refuse
    with pytest.raises(TorchmedicError, match="no such function") as caught:
        doctor("demo", **files)
    assert caught.value.run is None
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == saved


def test_a_run_that_measured_something_replaces_an_earlier_one(launcher):
    Path("run.json").write_text("{}")
    doctor("demo", json="run.json")
    assert json.loads(Path("run.json").read_text())["complete"]


@pytest.mark.parametrize("command", ["doctor", "bench", "check", "scan"])
def test_an_interrupted_session_still_writes_its_page(command):
    settings = parse_settings(html="page.html")
    with pytest.raises(KeyboardInterrupt), outputs.open_session(command, settings):
        raise KeyboardInterrupt
    assert "ended early" in Path("page.html").read_text()


HOLDER = """
import sys
from pathlib import Path
from torchmedic.commands.outputs import holding
with holding({"--any": Path(sys.argv[1])}):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("flag", ["recipe", "json", "html"])
def test_a_second_command_may_not_write_the_files_of_one_that_runs(launcher, flag):
    command = [sys.executable, "-c", HOLDER, "taken"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(TorchmedicError, match=f"give --{flag} another name"):
            doctor("demo", **{flag: "taken"})
        assert not launcher.workers
        first.kill()  # A command that dies holds nothing.
    assert doctor("demo", **{flag: "taken"}).complete


@pytest.mark.parametrize("flag", ["--json", "--html", "--recipe"])
def test_a_file_that_cannot_be_written_does_not_hide_the_verdict(launcher, run_main, flag):
    def block(worker, count, **fields):
        if not Path("out").is_dir():
            Path("out").unlink(missing_ok=True)
            Path("out").mkdir()
        return worker.time_block(count)

    launcher.answers[TimeBlock] = block
    status, out, err = run_main("doctor", "demo", flag, "out")
    assert status == 2
    assert "run is 2.00x" in out
    assert "'out'" in err.partition("error: ")[2]


def test_a_leak_that_passes_the_memory_limit_is_reported_before_the_error(launcher, run_main):
    def block(worker, count, replay, **fields):
        if replay:
            raise Failure("failed", "used 2 GiB, more than --kill-memory", code="out-of-memory")
        return worker.time_block(count)

    launcher.answers[TimeBlock] = block
    launcher.answers[Observe] = lambda worker, **fields: Profile(LEAKING, [])
    status, out, err = run_main("doctor", "demo")
    assert status == 2
    assert "memory-leak" in out
    assert "could not be measured as it is: used 2 GiB" in err
