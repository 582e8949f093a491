"""Real worker processes: their failures, their settings and their end."""

import json
import math
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from torchmedic.catalog.knobs import all_knobs, environment
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.core.units import MIB
from torchmedic.engine.measure.interleave import benchmark
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Variant
from torchmedic.workloads.workload import Workload

TARGET = """
import ctypes, os, time, torch

class Net(torch.nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act, self.kept = act, []

    def forward(self, x):
        print("user code may print")
        open("serving", "w").close()
        exec(self.act)
        return x + 1

def build(act="pass"):
    return Net(act), torch.ones(4)
"""


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    path = tmp_path_factory.mktemp("target") / "net.py"
    path.write_text(TARGET.replace('"serving"', repr(str(path.with_name("serving")))))
    return path


@pytest.fixture(scope="module")
def session():
    with Session("test", parse_settings(kill_memory="1.5GiB")) as session:
        yield session


def trial(session, target, act="pass", knobs=None):
    workload = Workload(f"{target}:build", params={"act": act})
    variant = Variant({"threads": 1} | (knobs or {}))
    schedule = Schedule("test", math.inf, requests=5)
    return benchmark(session, workload, ModelInfo(), [variant], schedule)[0]


@pytest.mark.parametrize(
    ("act", "status", "cause"),
    [
        ("1 / 0", "failed", "ZeroDivisionError"),
        ("ctypes.string_at(0)", "crashed", "SIGSEGV"),
        ("os._exit(3)", "crashed", "status 3"),
        ("self.kept.append(torch.ones(2**27))", "failed", "more than --kill-memory 1.50 GiB"),
    ],
)
def test_a_failure_is_a_result_with_its_cause(session, target, act, status, cause):
    result = trial(session, target, act)
    assert result.status == status
    assert cause in result.reason
    assert trial(session, target).status == "ok"


KILLED_AT_THE_THIRD_REQUEST = """
self.kept.append(torch.ones(10 * 2**20))
if len(self.kept) == 3 and len(os.listdir({folder!r})) < {kills}:
    open(os.path.join({folder!r}, str(os.getpid())), "w").close()
    os.kill({victim}, {signal})
    time.sleep(60)
"""


@pytest.mark.parametrize(
    ("victim", "number"),
    [("os.getpid()", 9), ("os.getpid()", 15), ("os.getppid()", 9)],
    ids=["SIGKILL", "SIGTERM", "its fork server"],
)
def test_a_worker_that_is_killed_from_outside_is_started_again(
    session, target, tmp_path, victim, number
):
    act = KILLED_AT_THE_THIRD_REQUEST.format(
        folder=str(tmp_path), kills=1, victim=victim, signal=number
    )
    result = trial(session, target, act)
    assert (result.status, result.value("requests")) == ("ok", 5)
    assert len(list(tmp_path.iterdir())) == 1
    # The new worker has served the earlier requests too.
    assert result.value("live_growth") == pytest.approx(200 * MIB, rel=0.02)


def test_a_worker_that_is_killed_twice_is_given_up_and_is_no_crash(session, target, tmp_path):
    act = KILLED_AT_THE_THIRD_REQUEST.format(
        folder=str(tmp_path), kills=9, victim="os.getpid()", signal=9
    )
    result = trial(session, target, act)
    assert (result.status, result.reason_code) == ("failed", "killed")
    assert len(list(tmp_path.iterdir())) == 2


def test_a_hang_is_a_timeout(session, target, monkeypatch):
    assert trial(session, target).status == "ok"
    monkeypatch.setattr(session, "settings", parse_settings(timeout=2))
    assert trial(session, target, "time.sleep(60)").status == "timeout"


def test_growth_is_what_the_requests_kept(session, target):
    result = trial(session, target, "self.kept.append(torch.ones(10 * 2**20))")
    assert 200 * MIB <= result.value("rss_growth") < 220 * MIB
    assert result.value("live_growth") == pytest.approx(200 * MIB, rel=0.02)


@pytest.mark.parametrize("allocator", ["glibc-tuned", "tcmalloc"])
def test_memory_that_set_up_freed_does_not_hide_growth(session, target, allocator):
    knobs = {"allocator": allocator, "threads": 1}
    try:
        environment(knobs, {})
    except Unavailable as error:
        pytest.skip(error.message)
    wasteful = target.with_name("wasteful.py")
    wasteful.write_text(f"{TARGET}\n[torch.ones(2**20) for _ in range(60)]")
    result = trial(session, wasteful, "self.kept.append(torch.ones(10 * 2**20))", knobs)
    assert result.value("rss_growth") > 180 * MIB


def test_a_setting_that_did_not_take_effect_skips_the_trial(session, target):
    target.with_name("own.py").write_text(f"{TARGET}\ntorch.set_num_threads(2)")
    result = trial(session, target.with_name("own.py"))
    assert (result.status, result.reason) == ("skipped", "threads=1 is not in effect: torch uses 2")


@pytest.mark.parametrize("allocator", ["glibc-tuned", "jemalloc"])
def test_process_settings_are_delivered_and_read_back(session, target, allocator):
    knobs = {"allocator": allocator, "hugepages": "on", "cache": 0, "threads": 3}
    try:
        environment(knobs, {})
    except Unavailable as error:
        pytest.skip(error.message)
    result = trial(session, target, knobs=knobs)
    assert (result.status, result.reason) == ("ok", None)
    for name, value in knobs.items():
        assert name == "threads" or all_knobs()[name].read_back(value)  # Not so in this process.


@pytest.mark.parametrize("knob", all_knobs().values(), ids=lambda knob: knob.name)
def test_each_knob_has_a_page_and_parses_its_values(knob):
    assert len(knob.doc) > 20
    values = [knob.parse(choice) for choice in knob.choices]
    assert [knob.parse(value) for value in values] == values
    with pytest.raises(TorchmedicError, match="no-such-value"):
        knob.parse("no-such-value")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_worker_and_a_readable_run(number, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    Path("net.py").write_text(TARGET.replace('act="pass"', 'act="time.sleep(600)"'))
    words = ["doctor", "net.py:build", "--json", "run.json", "--budget", "10m"]
    command = subprocess.Popen(
        [sys.executable, "-m", "torchmedic", *words],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(Path("serving").exists)
        workers = psutil.Process(command.pid).children(recursive=True)
    finally:
        command.send_signal(number)
    assert command.wait() == (-number if number == signal.SIGKILL else 130)
    assert len(workers) >= 2
    wait_until(lambda: all(map(gone, workers)))
    assert json.loads(Path("run.json").read_text())["complete"] is False
    assert not Path("torchmedic.toml").exists()


def test_weights_that_are_mapped_from_a_file_are_no_growth(tmp_path):
    torch.save({"weight": torch.ones(4096, 4096)}, tmp_path / "weights.pt")
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "def build():\n"
        "    model = torch.nn.Linear(4096, 4096, bias=False, device='meta')\n"
        f"    weights = torch.load({str(tmp_path / 'weights.pt')!r}, mmap=True)\n"
        "    model.load_state_dict(weights, assign=True)\n"
        "    return model, torch.ones(1, 4096)\n"
    )
    workload = Workload(f"{tmp_path / 'net.py'}:build")
    with Session("bench", parse_settings(threads=1)) as session:
        replay = Schedule("memory", 1, fresh=True, requests=3)
        [result] = benchmark(session, workload, ModelInfo(), [Variant()], replay)
    assert result.value("rss_growth") < 32 * MIB
