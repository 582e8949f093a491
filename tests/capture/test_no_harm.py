"""A recorded program's side effects happen once, and its data reaches no report."""

import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from torchmedic.commands import program
from torchmedic.core import confinement
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.program.running import record
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings

needs_confinement = pytest.mark.skipif(not confinement.can_confine(), reason="needs Landlock")
pytestmark = pytest.mark.skipif(not confinement.can_count_writes(), reason="needs /proc/self/io")

PACKAGE = """
import logging
logging.basicConfig(filename="job.log", filemode="w", level=logging.INFO)
"""
MODELS = """
import csv, socket, sqlite3, sys, torch
from torch import nn

db = sqlite3.connect("rows.db")
db.execute("create table rows(x)")
table = csv.writer(open("table.csv", "w"))
sender, receiver = socket.socketpair()

class Inner(nn.Linear):
    pass

class Saves(nn.Linear):
    def embed(self, x, path):
        y = self(x)
        torch.save(y, path)  # Saves.embed
        return y

class Indexes(nn.Linear):
    def index(self, x):
        y = self(x)
        db.execute("insert into rows values (1)")  # Indexes.index
        return y

class Sends(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.inner = Inner(*sizes)

    def forward(self, x):
        y = self.inner(x)
        sender.sendall(b"!")  # Sends.forward
        return y

class Hooked(nn.Linear):
    pass

def audit(module, args, output):
    with open("audit.log", "a") as log:  # Hooked.forward
        log.write("called\\n")

class Chatty(nn.Linear):
    def forward(self, x):
        import colorsys
        print("called", flush=True)
        sys.stderr.write("called\\n")
        table.writerow(["called"])
        return super().forward(x)
"""
MAIN = """
import logging, torch
from app.models import *

torch.set_num_threads(1)
torch.set_grad_enabled(False)
torch.manual_seed(0)
saves, indexes, sends, hooked, chatty = (
    kind(4, 4).eval() for kind in (Saves, Indexes, Sends, Hooked, Chatty)
)
hooked.register_forward_hook(audit)
for number in range(5):
    x = torch.rand(2, 4)
    saves.embed(x, f"{number}.pt"), indexes.index(x), sends(x), hooked(x), chatty(x)
    logging.info("done")
db.commit()
"""


def contents():
    files = (path for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path): path.read_bytes() for path in files}


def unconfine(monkeypatch):
    for module in confinement, program:
        monkeypatch.setattr(module, "can_confine", lambda: False)


def replay(source, *names):
    """Record, and have real workers reproduce these models. Gives the run and the recording."""
    Path("main.py").write_text(source)
    words = [sys.executable, "main.py"]
    session = Session("check", parse_settings(threads=1))
    with session, program.recorded(session, words) as recording:
        after_one_run = contents()
        models = [model for model in recording.models if model.name in names]
        try:
            errors = program.measure_each(
                session, recording, models, lambda own, model, workload: own.describe(workload)
            )
        finally:
            assert contents() == after_one_run
    assert not errors and len(models) == len(names)
    return session.run, recording


def write_package():
    Path("app").mkdir()
    Path("app/__init__.py").write_text(PACKAGE)
    Path("app/models.py").write_text(MODELS)


@pytest.mark.parametrize("confined", [pytest.param(True, marks=needs_confinement), False])
def test_calls_that_reach_outside_are_named_and_the_models_within_are_replayed(
    confined, monkeypatch
):
    if not confined:
        unconfine(monkeypatch)
    write_package()
    run, recording = replay(MAIN, "Indexes", "Hooked", "Chatty")
    marked = [(re.search(r"# (\S+)$", text), n) for n, text in enumerate(MODELS.split("\n"), 1)]
    said = re.findall(r"(\S+) reaches outside its process at models.py:(\d+)", " ".join(run.notes))
    assert sorted(said) == sorted((mark[1], str(line)) for mark, line in marked if mark)
    assert ("cannot confine" in " ".join(run.notes)) != confined
    replayed = {model.name: model.methods for model in recording.models if model.manifest}
    assert replayed == {n: ["forward"] for n in ("Saves", "Indexes", "Inner", "Hooked", "Chatty")}
    assert Path("audit.log").read_text() == "called\n" * 5
    assert Path("job.log").read_text().count("done") == 5
    with closing(sqlite3.connect("rows.db")) as db:
        assert db.execute("select count(*) from rows").fetchone() == (5,)


def test_a_rerun_counts_the_same_calls_as_the_recording():
    write_package()
    Path("main.py").write_text(MAIN)
    with Session("doctor", parse_settings()) as session:
        first = record(session, [sys.executable, "main.py"])
        Path("rows.db").unlink()
        assert record(session, [sys.executable, "main.py"], first).signature() == first.signature()


LATE = """
import torch

class Net(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls % PERIOD == 0:
            WRITE
        return super().forward(x)

torch.manual_seed(0)
net = Net(4, 4).eval()
for _ in range(3):
    net(torch.rand(2, 4))
"""


@pytest.mark.parametrize(
    ("confined", "period", "write", "words"),
    [
        # Only a worker gets to the fourth call.
        pytest.param(True, 4, "torch.save(x, 'x.pt')", "RuntimeError", marks=needs_confinement),
        (False, 4, "open('x.txt', 'w')", "PermissionError"),
        (False, 3, "torch.save(x, 'x.pt')", "reaches outside its process"),
    ],
)
def test_a_write_that_the_first_calls_do_not_make_is_not_repeated_either(
    confined, period, write, words, monkeypatch
):
    if not confined:
        unconfine(monkeypatch)
    with pytest.raises(TorchmedicError, match=f"{words} at main.py:10"):
        replay(LATE.replace("PERIOD", str(period)).replace("WRITE", write), "Net")


def test_nothing_is_replayed_where_writes_can_be_neither_stopped_nor_seen(monkeypatch):
    unconfine(monkeypatch)
    monkeypatch.setattr(program, "can_count_writes", lambda: False)
    with pytest.raises(TorchmedicError, match="neither confine a worker nor"):
        replay(LATE.replace("PERIOD", "99").replace("WRITE", "pass"), "Net")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_doctor_that_is_stopped_leaves_the_folder_as_after_one_run(stop, tmp_path_factory):
    write_package()
    Path("main.py").write_text(MAIN)
    temporary = tmp_path_factory.mktemp("temporary")
    words = [sys.executable, "-m", "torchmedic", "doctor", "--", sys.executable, "main.py"]
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, text=True) as doctor:
        assert any(line.startswith("loading") for line in doctor.stderr)
        after_one_run = contents()
        assert any("references" in line for line in doctor.stderr)
        doctor.send_signal(stop)
        doctor.stderr.read()  # It ends once the cleanup processes have ended too.
    del after_one_run[".torchmedic.toml.lock"]
    assert contents() == after_one_run
    assert not list(temporary.glob("torchmedic-*"))


QUOTING = """
import sys, torch
from torch import nn

class Scorer(nn.Conv2d):
    def forward(self, x, patient, number):
        if x.min() < 0:
            raise ValueError(f"bad scan of {patient}, number {number}")
        y = super().forward(x)
        off = not x.is_contiguous()
        return {"logits": y, f"{patient} scan": {number: y + off}}

torch.manual_seed(0)
scorer = Scorer(3, 4, 3).eval()
with torch.no_grad():
    for _ in range(3):
        scorer(torch.rand(1, 3, 8, 8), sys.argv[1], int(sys.argv[2]))
"""


def test_no_argument_reaches_a_report_through_an_exception_or_an_outputs_key(cli):
    Path("main.py").write_text(QUOTING)
    flags = (
        "--vary",
        "layout=channels_last",
        "--threads",
        1,
        "--json",
        "run.json",
        "--html",
        "run.html",
    )
    done = cli("check", *flags, "--", sys.executable, "main.py", "Jane Roe", 918273645)
    saved = Path("run.json").read_text()
    assert "ValueError at main.py:8" in saved
    assert "output.logits" in saved and "output.#1.#0" in done.stdout
    for text in saved, Path("run.html").read_text(), done.stdout, done.stderr:
        assert "Roe" not in text and "918273645" not in text


CROWD = """
import time, torch
from torch import nn

class Small(nn.Linear):
    pass

class Rare(nn.Linear):
    pass

class Costly(nn.Linear):
    def forward(self, x):
        time.sleep(0.5)
        return super().forward(x)

torch.set_num_threads(1)
torch.set_grad_enabled(False)
for width in range(1, 71):
    Small(width, 1).eval()(torch.rand(1, width))
Rare(2000, 1000).eval()(torch.rand(1, 2000))
costly = Costly(2000, 1000).eval()
for _ in range(3):
    costly(torch.rand(1, 2000))
"""


def test_one_limit_holds_for_the_recording_and_the_costliest_model_is_kept():
    Path("main.py").write_text(CROWD)
    with Session("doctor", parse_settings()) as session:
        session.disk_limit = 17e6  # Each large model takes 8 MB.
        models = {m.name: m for m in record(session, [sys.executable, "main.py"]).models}
        assert session.disk_room() > 0
    assert models["Costly"].manifest
    assert "half of the free space in the temporary folder" in models["Rare"].problem
