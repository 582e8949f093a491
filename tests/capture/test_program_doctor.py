"""The doctor on a made-up recording of several models, with made-up workers."""

from dataclasses import replace
from pathlib import Path

import pytest
from fakes import FakeLauncher, FakeWorker

from torchmedic.catalog.recipe import load_recipe
from torchmedic.commands import doctor_program, program
from torchmedic.commands.doctor_program import tune_program
from torchmedic.commands.tuning import DoctorOptions
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.program import timeline
from torchmedic.engine.program.estimate import estimate
from torchmedic.records.goal import Goal
from torchmedic.records.protocol import load
from torchmedic.records.recording import RecordedCall, RecordedModel, Recording, TimeSpent
from torchmedic.records.runfile import load_run
from torchmedic.report import markdown
from torchmedic.report.assemble import view_of

LAUNCH_SECONDS = 1.0


def model(name, *spans, **fields):
    calls = [
        RecordedCall(name, name.lower(), "forward", 1, thread, start, seconds)
        for thread, (start, seconds) in enumerate(spans)
    ]
    return RecordedModel(name, name, name.lower(), calls, **{"manifest": name, **fields})


def latency(knobs):
    return 0.01 / (2 if knobs.get("prepack") else 1) / (1.25 if knobs.get("cache") == 16 else 1)


@pytest.fixture
def doctor(monkeypatch):
    def inspect(worker, workload, knobs):
        return replace(FakeWorker.inspect_model(worker, workload, knobs), structure=workload.name)

    def doctor(models, seconds, times=()):
        launcher = FakeLauncher(latency, answers={load.InspectModel: inspect}, rss=1, varying=True)
        recording = Recording("python job.py", 0.0, seconds, False, models, list(times))
        monkeypatch.setattr("torchmedic.engine.session.Launcher", lambda limit: launcher)
        monkeypatch.setattr(program, "record", lambda session, words: recording)
        monkeypatch.setattr(doctor_program, "launch_seconds", lambda recipe: LAUNCH_SECONDS)
        options = DoctorOptions(Goal("latency", None, None), (), 2e-2, Path("recipe.toml"))
        with launcher.session(json="run.json") as session:
            tune_program(session, ["python", "job.py", "a secret"], options, rerun=False)
        return load_run(Path("run.json"))

    return doctor


def test_each_model_gets_its_part_of_one_recipe_and_the_estimate_follows_their_shares(doctor):
    models = [model("Big", (2, 10)), model("Small", (12, 5)), model("Tiny", (17, 0.01))]
    run = doctor(models, seconds=20)
    recipe = load_recipe(Path("recipe.toml"))
    assert list(recipe.models) == ["Big", "Small"]
    assert all(part.variant.knobs["prepack"] == "on" for part in recipe.models.values())
    # The first model chose the process setting, and the second was measured under it.
    assert recipe.variant.knobs == {"cache": 16}
    assert recipe.models["Small"].verified["speedup"] == pytest.approx(2.5, rel=0.01)
    estimate = run.summary["program"]["estimate"]
    assert estimate["after"] == pytest.approx(5 + 15 / 2.5 + LAUNCH_SECONDS, rel=0.01)
    view = view_of(run)
    assert "By estimate, the whole program is then 1.67x" in view.conclusion
    reported = {entry.name for entry in view.entries if entry.reported}
    assert reported == {"Big, before", "Big, after", "Small, before", "Small, after"}
    assert {plot.title.partition(":")[0] for plot in view.plots} == {"Big", "Small"}
    page = markdown.render(view)
    assert "Tiny is not measured" in page and "-- python job.py ..." in page
    assert "secret" not in page + Path("run.json").read_text() + Path("recipe.toml").read_text()


def test_an_edited_recipe_is_kept_and_the_doctors_own_output_is_not(doctor):
    def copies():
        run = doctor([model("Big", (2, 10)), model("Small", (12, 5))], seconds=20)
        return markdown.render(view_of(run)), sorted(Path().glob("recipe.backup*"))

    recipe = Path("recipe.toml")
    assert copies()[1] == []
    recipe.write_bytes(recipe.read_bytes().replace(b"\n", b"\r\n"))  # As git may check it out.
    assert copies()[1] == []
    edits = [recipe.read_text() + "# Slower on the old hosts.\n", "format = 1\n"]
    for number, edited in enumerate(edits, 1):
        recipe.write_text(edited)
        page, kept = copies()
        assert [copy.read_text() for copy in kept] == edits[:number]
        assert f"kept as recipe.backup-{number}.toml" in page
        assert list(load_recipe(recipe).models) == ["Big", "Small"]


def test_no_estimate_is_made_from_a_speed_that_is_inconclusive(doctor):
    run = doctor([model("Net", (2, 10))], seconds=20)
    assert estimate(run)["speedup"] > 1
    run.comparisons = [replace(timing, verdict="inconclusive") for timing in run.comparisons]
    assert estimate(run) is None


def test_the_headline_says_where_the_time_goes_if_the_model_takes_a_tenth(doctor):
    times = [TimeSpent(2.0, {"resize() in job.py": [7.0, 7.0]})]
    conclusion = view_of(doctor([model("Net", (1, 1))], 10, times)).conclusion
    assert conclusion.startswith("The model takes only 10% of this program's time.")
    assert "resize() in job.py" in conclusion


def test_the_checked_calls_are_counted_against_all_that_the_program_made(doctor):
    run = doctor([model("Net", *((start, 0.5) for start in range(112)))], seconds=120)
    assert "of your 112 real calls" in view_of(run).assurance


def test_a_model_that_cannot_be_carried_is_named_and_the_others_are_tuned(doctor):
    stuck = model("Stuck", (0, 6), manifest="", problem="it holds a socket")
    run = doctor([stuck, model("Net", (6, 4))], seconds=10)
    assert list(load_recipe(Path("recipe.toml")).models) == ["Net"]
    assert "Not measured: Stuck, with 60% of the models' time." in view_of(run).conclusion
    Path("recipe.toml").unlink()
    with pytest.raises(TorchmedicError, match=r"(?s)holds a socket.*file\.py:name") as raised:
        doctor([stuck], seconds=10)
    assert "no model measured" in view_of(raised.value.run).conclusion
    assert not Path("recipe.toml").exists()


def test_calls_that_overlap_share_their_time_and_a_server_waits_between_them():
    models = [model("First", (1, 2), (1, 2)), model("Second", (2, 2))]
    times = [TimeSpent(5.0, {"decode() in server.py": [20.0, 1.0]})]
    time = timeline.account(Recording("server", 0.0, 60.0, True, models, times))
    assert time["models"] == {"First": 2.0, "Second": 1.0}
    assert (time["startup"], time["rest"], time["waiting"]) == (1.0, 1.0, 55.0)
