"""One awkward program is recorded once, and each test looks at one of its models."""

import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch import nn

from torchmedic.capture.record import models
from torchmedic.capture.record.profiler import Profiler
from torchmedic.commands.program import recorded
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.channel import decode
from torchmedic.records.recording import RECORDED
from torchmedic.worker.load import variant
from torchmedic.worker.load.recorded import reproduce
from torchmedic.worker.state import State
from torchmedic.workloads.workload import Workload

NETS = """
import pathlib, torch

with pathlib.Path(__file__).with_name("imports.log").open("a") as log:
    log.write("imported\\n")

class Neighbour(torch.nn.Linear):
    pass
"""
PROGRAM = """
import dataclasses, multiprocessing, socket, threading, time
import torch
from torch import nn
from neighbour import Neighbour

torch.set_num_threads(1)
torch.manual_seed(0)
torch.set_grad_enabled(False)

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.eval()

    def forward(self, x):
        return self.layer(x)

class Encoder(Base):
    def encode(self, texts, on_done=None):
        rows = torch.tensor([[float(len(text))] * 4 for text in texts])
        if on_done:
            on_done()
        return self.forward(rows).numpy()

class Exporter(Base):
    def export(self, x):
        result = self(x)
        with open("exports.log", "a") as log:
            log.write("exported\\n")
        return result

@dataclasses.dataclass
class Request:
    images: list
    cache: dict

class Mutating(Base):
    def forward(self, request):
        request.cache["calls"] = request.cache.get("calls", 0) + 1
        return [self.layer(image.mul_(2)) * request.cache["calls"] for image in request.images]

class Shared(Base):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
        nn.utils.parametrizations.weight_norm(self.layer)

class Sampler(Base):
    def forward(self, x):
        return self.layer(x) + torch.randn_like(x)

class Connected(Base):
    pass

class Forgetful(Base):
    def forward(self, x):
        return nn.functional.dropout(self.layer(x), 0.5, self.training)

class Switched(Base):
    scale = 1

    def forward(self, x):
        return self.layer(x) * self.scale

class Converted(Base):
    pass

class Busy(Base):
    pass

def note_done():
    with open("callbacks.log", "a") as log:
        log.write("called\\n")

def prepare():
    time.sleep(0.4)

encoder = Encoder()
for count in 1, 3, 2:
    encoder.encode(["a secret sentence"] * count)
encoder.encode(["a secret sentence"], on_done=note_done)
encoder.encode(["a secret sentence"], on_done=lambda: print("called back"))
prepare()

Exporter().export(torch.rand(2, 4))
mutating, cache = Mutating(), {}
for size in 2, 3:
    mutating(Request([torch.rand(size, 4), torch.rand(1, 4)], cache))

shared = Shared()
callers = [threading.Thread(target=shared, args=(torch.rand(2, 4),)) for _ in range(2)]
callers.append(multiprocessing.get_context("fork").Process(target=shared, args=(torch.rand(3, 4),)))
for caller in callers:
    caller.start()
    caller.join()

Sampler()(torch.rand(2, 4))
Neighbour(4, 4).eval().forward(torch.rand(250_000, 4)[:2])
nn.Softmax(1)(torch.rand(2, 4))
torch.jit.script(nn.Sequential(nn.Linear(4, 2)).eval())(torch.rand(2, 4))

connected = Connected()
connected.peer = socket.socket()
connected(torch.rand(2, 4))
Forgetful().train()(torch.rand(8, 4))
switched = Switched()
for switched.scale in 1, 2:
    switched(torch.rand(2, 4))

converted = Converted()
converted(torch.rand(2, 4))
time.sleep(1)
converted.double()(torch.rand(2, 4).double())

busy = Busy()
for rows in [5] * 1500 + [1, 9] + [5] * 500:
    busy(torch.rand(rows, 4))
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    (folder / "neighbour.py").write_text(NETS)
    (folder / "program.py").write_text(PROGRAM)
    with pytest.MonkeyPatch.context() as patch, Session("doctor", parse_settings()) as session:
        patch.chdir(folder)
        with recorded(session, [sys.executable, "program.py"]) as recording:
            by_name = {model.name: model for model in recording.models}
            yield SimpleNamespace(folder=folder, models=by_name, summary=session.run.summary)


@pytest.fixture
def carry(program, monkeypatch):
    """Load a model as a worker does, and have it reproduce its recorded outputs."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def carry(name):
        state = State(None)
        variant.build(state, Workload(RECORDED + program.models[name].manifest, label=name))
        reproduce(state)
        return state

    return carry


def test_only_outermost_modules_with_weights_are_models(program):
    assert set(program.models) == {
        *("Encoder", "Exporter", "Mutating", "Shared", "Sampler", "Neighbour"),
        *("RecursiveScriptModule", "Connected", "Forgetful", "Switched", "Busy"),
        *("Converted", "Converted-2"),
    }


def test_a_method_with_texts_is_replayed_whole_and_its_callback_is_not(program, carry, capsys):
    assert [call.method for call in program.models["Encoder"].calls] == ["encode"] * 5
    calls = carry("Encoder").requests.calls
    # The call whose callback wrote a file is timed, but not kept.
    assert sorted(len(call.args[0]) for call in calls) == [1, 1, 2, 3]
    assert (program.folder / "callbacks.log").read_text() == "called\n"
    assert capsys.readouterr().out == ""


def test_of_a_method_that_writes_a_file_only_the_call_within_is_replayed(program, carry):
    assert carry("Exporter").requests.methods == {"forward"}
    assert (program.folder / "exports.log").read_text() == "exported\n"


def test_arguments_are_saved_as_they_were_before_the_call(carry):
    caches = [call.args[0].cache for call in carry("Mutating").requests.calls]
    assert sorted(caches, key=len) == [{}, {"calls": 1}]


def test_calls_from_threads_and_children_are_one_model(program, carry):
    calls = program.models["Shared"].calls
    assert len({call.process for call in calls}) == 2
    assert len({call.thread for call in calls}) == 3
    assert len(carry("Shared").requests.calls) == 3
    assert program.models["Shared"].threads == 1


@pytest.mark.parametrize("name", ["Sampler", "RecursiveScriptModule", "Converted-2"])
def test_a_random_scripted_or_converted_model_reproduces_its_output(carry, name):
    assert carry(name).remarks == []


def test_a_stall_does_not_hide_a_later_change_of_the_model(monkeypatch):
    clock, identify = SimpleNamespace(now=0), models.identify

    def stalled(model):
        clock.now += 1
        return identify(model)

    time = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: 0)
    monkeypatch.setattr(models, "time", time)
    monkeypatch.setattr(models, "identify", stalled)
    identities, model = models.Identities(), nn.Linear(2, 2)
    assert identities.of(model) != identities.of(model.double())


def test_a_worker_imports_none_of_the_programs_scripts(program, carry):
    assert type(carry("Neighbour").original).__name__ == "Neighbour"
    assert (program.folder / "imports.log").read_text() == "imported\n"


def test_a_batch_is_saved_without_the_data_set_that_it_is_a_view_of(program):
    [call] = program.models["Neighbour"].calls
    assert call.shapes == ["2x4"] and call.sample.size < 10_000


def test_a_model_is_carried_without_its_connection(carry):
    assert type(carry("Connected").original.peer).__name__ == "LeftBehind"


@pytest.mark.parametrize(
    ("name", "words"),
    [("Forgetful", r"model\.eval\(\)"), ("Switched", "saved call 2 has other values")],
)
def test_a_model_that_answers_otherwise_in_a_worker_is_refused(carry, name, words):
    with pytest.raises(TorchmedicError, match=words):
        carry(name)


def test_every_call_is_noted_and_a_bounded_sample_with_the_extremes_is_kept(program):
    model = program.models["Busy"]
    kept = decode(Path(model.manifest).read_bytes()).calls
    assert model.count == 2002 and len(kept) <= 1000
    assert any(call.count > 1 for call in model.calls)
    assert {call.shapes[0] for call in kept} == {"1x4", "5x4", "9x4"}
    assert len(list(Path(model.manifest).parent.glob("*.call"))) < 1100


def test_the_time_adds_up_and_names_the_users_line_and_the_call_on_it(program):
    time = program.summary["program"]["time"]
    parts = time["startup"] + sum(time["models"].values()) + time["rest"]
    assert parts == pytest.approx(time["seconds"])
    line = PROGRAM.splitlines().index("    time.sleep(0.4)") + 1
    assert f"time.sleep at program.py:{line} in prepare()" in time["rest_places"]
    assert "imports" in time["startup_places"]
    assert "secret" not in repr(program.summary)


def test_a_thread_that_sleeps_in_the_background_takes_no_share_of_the_time(tmp_path, monkeypatch):
    def frame(instruction):
        return SimpleNamespace(f_code=frame.__code__, f_lasti=instruction)

    profiler, sleeper = Profiler(tmp_path), frame(0)
    for busy in frame(2), frame(4), frame(4):
        frames = {threading.get_ident(): None, 1: sleeper, 2: busy}
        monkeypatch.setattr(sys, "_current_frames", frames.copy)
        working = profiler._working()
    assert working == [busy]
