"""What a recording says of how a program calls its models: from which threads, and to train."""

import sys
from pathlib import Path

import pytest

from torchmedic.commands.program import measure_each, recorded
from torchmedic.engine.program.timeline import typical_step
from torchmedic.engine.program.usage import Load, load_of
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.recording import (
    BACKWARD,
    OPTIMIZER_STEP,
    RecordedCall,
    RecordedModel,
    Recording,
)
from torchmedic.worker.load import variant
from torchmedic.worker.load.recorded import reproduce
from torchmedic.worker.state import State

PROGRAM = """
import threading
import torch
from torch import nn

class Student(nn.Sequential):
    pass

class Teacher(nn.Linear):
    pass

class Careless(nn.Linear):
    pass

class Served(nn.Linear):
    pass

torch.manual_seed(0)
student = Student(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
student[0].requires_grad_(False)
teacher, careless, served = Teacher(4, 2).eval(), Careless(4, 2).eval(), Served(4, 2).eval()
optimizer, criterion = torch.optim.SGD(student[3].parameters(), 0.1), nn.MSELoss()
with torch.no_grad():
    student.eval()(torch.rand(3, 4))
student.train()[1].eval()
for _ in range(5):
    rows = torch.rand(8, 4)
    with torch.no_grad():
        wanted = teacher(rows)
    careless(rows)
    criterion(student(rows), wanted).backward()
    optimizer.step()

everyone, lock = threading.Barrier(6), threading.Lock()

def serve():
    everyone.wait()
    with lock, torch.no_grad():
        served(torch.rand(1, 4))
    everyone.wait()

for thread in [threading.Thread(target=serve) for _ in range(6)]:
    thread.start()
"""


def test_each_model_is_replayed_as_the_program_used_it():
    Path("program.py").write_text(PROGRAM)
    workloads = {}

    def measure(session, model, workload):
        workloads[model.name] = workload
        if model.name == "Student":
            state = State(None)
            variant.build(state, workload)
            reproduce(state)
            assert [layer.training for layer in state.original] == [True, False, True, True]
            assert not state.original[0].weight.requires_grad
            assert {call.args[0].shape for call in state.requests.calls} == {(8, 4)}

    with (
        Session("doctor", parse_settings()) as session,
        recorded(session, [sys.executable, "program.py"]) as recording,
    ):
        assert not measure_each(session, recording, recording.models, measure)
    found = {name: (w.train, w.callers, w.at_once) for name, w in workloads.items()}
    assert found == {
        "Student": (True, 1, 1),
        "Teacher": (False, 1, 1),
        "Careless": (False, 1, 1),
        "Served": (False, 6, 1),
    }
    step = session.run.summary["program"]["step"]
    assert step["count"] == 5
    assert {name for name, seconds in step["backward"].items() if seconds} == {"Student"}


def call(start, seconds, thread=1, process=1, live=1, method="forward", **more):
    return RecordedCall(
        "Net", "s", method, process, thread, start, seconds, live_threads=live, **more
    )


@pytest.mark.parametrize(
    ("calls", "load"),
    [
        ([call(n, 0.5, live=9) for n in range(8)], Load(1, 1, 1)),
        # A pool behind a lock, and one whose calls overlap.
        ([call(n, 1, thread=n % 4, live=5) for n in range(8)], Load(4, 1, 1)),
        ([call(n // 4, 1, thread=n % 4, live=5) for n in range(8)], Load(4, 4, 1)),
        # A thread for each request.
        ([call(n // 2, 1, thread=n, live=3) for n in range(100)], Load(3, 2, 1)),
        # One burst does not make a busy server.
        ([call(max(n, 3), 1, thread=n % 4, live=5) for n in range(40)], Load(4, 1, 1)),
        ([call(n // 2, 1, thread=n % 2, process=n % 2) for n in range(8)], Load(1, 1, 2)),
    ],
)
def test_the_load_follows_from_when_and_where_calls_ran(calls, load):
    assert load_of(RecordedModel("Net", "Net", "s", calls)) == load


def test_a_typical_step_leaves_out_recording_and_the_steps_that_also_save():
    model, steps, now = RecordedModel("Net", "Net", "s", []), [], 0.0
    for number in range(9):
        now += 60 if number == 4 else 0.5
        model.calls.append(call(now, 1, overhead=0.25))
        model.backward.append(call(now + 1.25, 2, method=BACKWARD))
        steps.append(call(now + 3.25, 0.75, method=OPTIMIZER_STEP))
        now += 4
    step = typical_step(Recording("train", 0, now, False, [model], optimizer_steps=steps))
    assert step == {
        "count": 9,
        "seconds": 4.25,
        "forward": {"Net": 1},
        "backward": {"Net": 2},
        "optimizer": 0.75,
    }
