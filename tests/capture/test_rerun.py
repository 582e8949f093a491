"""`doctor --rerun`: when the command runs again, which runs count, and what the report says."""

import os
import pty
import sys
from pathlib import Path

import pytest
import served
from served import Net, write_recipe

import torchmedic
from torchmedic.cli import progress
from torchmedic.core.errors import CommandFailed
from torchmedic.engine.program import printed, rerun
from torchmedic.engine.program.running import record
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.recording import RecordedCall, RecordedModel, Recording
from torchmedic.records.run import Run
from torchmedic.report.program import rerun as report


@pytest.fixture
def session():
    with Session("doctor", parse_settings()) as session:
        yield session


def recording(seconds=30.0, shapes=("1x3",), stopped=False):
    calls = [RecordedCall("Net", "s", "forward", 1, 1, 0.0, 1.0, shapes=[s]) for s in shapes]
    model = RecordedModel("Net", "Net", "s", calls)
    return Recording("python job.py", 0.0, seconds, stopped, [model])


@pytest.fixture
def runs(monkeypatch):
    """Each run takes the next of `runs.outcomes`, and notes its side in `runs.made`."""

    def fake(session, words, like, stdout, stderr):
        fake.made.append("after" if "run" in words else "before")
        stdout.write(b"cat\n")
        outcome = fake.outcomes.pop(0)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    fake.made, fake.outcomes = [], []
    monkeypatch.setattr(rerun, "record", fake)
    return fake


def measure(session, wanted=True, first=None):
    again = rerun.Rerun(session, ["python", "job.py"])
    return again.measure(first or recording(), Path("recipe.toml"), wanted)


def words_of(found):
    run = Run("doctor", summary={"program": {"name": "python job.py", "rerun": found}})
    return " ".join([report.sentence(run), *report.blocks(run)[-1].lines])


def test_the_command_is_not_run_again_unasked(session, runs):
    assert measure(session, wanted=None) is None
    session.progress.confirm = lambda question: True
    assert measure(session, wanted=False) is None
    assert measure(session, wanted=None, first=recording(stopped=True)) is None
    assert "was stopped" in words_of(measure(session, first=recording(stopped=True)))
    assert runs.made == []


def test_a_yes_times_pairs_in_alternating_order(session, runs):
    session.progress.confirm = lambda question: "6 more times" in question
    runs.outcomes += map(recording, [20.0, 30.0, 31.0, 20.0, 21.0, 30.0])
    found = measure(session, wanted=None)
    assert runs.made == ["after", "before", "before", "after", "after", "before"]
    assert found["pairs"] == [(30, 20), (31, 20), (30, 21)]
    assert 1 < found["low"] < found["speedup"] == 91 / 61 < found["high"]
    assert "1.49x as fast (" in words_of(found) and "output is the same." in words_of(found)


def test_a_gain_within_the_noise_is_called_so(session, runs):
    runs.outcomes += map(recording, [25.0, 30.0, 28.0, 31.0, 26.0, 30.0])
    assert "which noise may explain" in words_of(measure(session))


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (recording(1.0, shapes=("1x3", "1x3")), "other model calls than the recording: 2 in place"),
        (recording(1.0, shapes=("1x4",)), "with other shapes"),
        (recording(1.0, stopped=True), "was stopped"),
        (CommandFailed("failed", None, 3), "failed with exit status 3"),
    ],
)
def test_a_run_that_differs_does_not_count_and_is_the_last(session, runs, outcome, cause):
    runs.outcomes += [recording(20.0), recording(30.0), recording(30.0), outcome]
    found = measure(session)
    assert (len(runs.made), found["pairs"], found["low"]) == (4, [(30, 20)], None)
    assert cause in words_of(found) and "gives no interval" in words_of(found)


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ([b"a\nb\n"] * 2, [b"a\nb\n", b"a\nc\n"], "differs in 1 of 2 lines, first in line 2."),
        ([b"a\n"] * 2, [b"a\nb\n"] * 2, "differs in 1 of 2 lines, first in line 2."),
        ([b"class 1\n"] * 2, [b"class 2\n"] * 2, "first in line 1."),
        ([b"[0.5   0.251]\n"] * 2, [b"[0.5  0.25]\n"] * 2, "numbers and by at most 0.001."),
        ([b"a\n1.1 s", b"a\n1.2 s"], [b"a\n0.7 s"] * 2, "the same, apart from 1 line that varies"),
        ([b"\xff1", b"\xff2"], [b"\xff1"] * 2, "cannot be compared"),
        ([b""] * 2, [b""] * 2, "prints nothing"),
    ],
)
def test_standard_output_is_compared(before, after, said):
    paths = [Path(str(number)) for number in range(4)]
    for path, text in zip(paths, before + after, strict=True):
        path.write_bytes(text)
    found = {"pairs": [(2, 1)] * 2, "speedup": 2, "low": 2, "high": 2, "verdict": "faster"}
    found |= {"problem": None, "output": printed.compare(paths[:2], paths[2:])}
    assert said in words_of(found)


@pytest.mark.parametrize(("typed", "agreed"), [(b"y\n", True), (b"\n", False), (b"", False)])
def test_only_a_yes_on_a_terminal_is_a_yes(monkeypatch, typed, agreed):
    asker = progress._Lines()
    keyboard, terminal = pty.openpty()
    saved = os.dup(0)

    class Screen:
        def isatty(self):
            return True

        def write(self, text):
            if "[y/N" in text:
                os.write(keyboard, typed)

        def flush(self):
            pass

    with open(terminal) as stdin:  # noqa: PTH123
        os.dup2(terminal, 0)
        try:
            assert not asker.confirm("again?")  # Its stderr is no terminal.
            monkeypatch.setattr(sys, "stdin", stdin)
            monkeypatch.setattr(sys, "stderr", Screen())
            monkeypatch.setattr(progress, "_ANSWER_SECONDS", 30 if typed else 0.1)
            assert asker.confirm("again?") == agreed
        finally:
            os.dup2(saved, 0)
            os.close(saved)
            os.close(keyboard)


@pytest.mark.parametrize(
    ("estimated", "verdict", "said"),
    [
        (0.97, None, "is estimated to be slower"),
        (1.01, None, "next to nothing"),
        (0.97, "faster", ""),
        (1.3, "inconclusive", ""),
        (1.3, "slower", "was measured to be slower"),
    ],
)
def test_a_recipe_that_does_not_pay_for_itself_is_pointed_out(estimated, verdict, said):
    program = {"stopped": False, "estimate": {"speedup": estimated, "setup": 1.0}}
    measured = {"verdict": verdict, "speedup": 0.8 if verdict == "slower" else 1.2}
    program |= {"rerun": verdict and measured, "models": {}}
    text = " ".join(report.caution(Run("doctor", summary={"program": program})))
    assert said in text if said else not text


def test_rerun_needs_a_command():
    with pytest.raises(torchmedic.TorchmedicError, match="--rerun times a whole command"):
        torchmedic.doctor("demo", rerun=True)


JOB = """
import sys, torch
from served import Net, image, is_rewritten

first, second = Net(), Net(width=5).eval()
for _ in range(2):
    first.encode(image())
    with torch.no_grad():
        second.forward(image()), second(image())
print("same")
print(is_rewritten(first), is_rewritten(second))
"""


@pytest.mark.parametrize("knobs", [served.FAST, {"dtype": "bfloat16"}])
def test_a_rewritten_program_makes_the_calls_that_were_recorded(session, monkeypatch, knobs):
    folders = [str(Path(served.__file__).parent), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, folders)))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(rerun, "_MOST_PAIRS", 1)
    Path("job.py").write_text(JOB)
    recipe = write_recipe(Path("recipe.toml"), Net(), Net(width=5), knobs=knobs)
    words = [sys.executable, "job.py"]
    found = rerun.Rerun(session, words).measure(record(session, words), recipe, True)
    assert (found["problem"], found["messages"], len(found["pairs"])) == (None, [], 1)
    assert (found["output"]["different"], found["output"]["first"]) == (1, 2)
    assert (session.folder / "rerun-1.out").read_text() == "same\nTrue True\n"
