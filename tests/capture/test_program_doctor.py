"""The doctor on a made-up recording of several models, with made-up workers."""

from dataclasses import replace
from pathlib import Path

import pytest
from fakes import FakeLauncher, FakeWorker, always

from torchmedic.catalog.recipe import load_recipe
from torchmedic.commands import doctor_program, program
from torchmedic.commands.check import failed
from torchmedic.commands.doctor_program import tune_program
from torchmedic.commands.tuning import DoctorOptions
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.program import timeline
from torchmedic.engine.program.replays import check_samples
from torchmedic.engine.program.timeline import estimate
from torchmedic.records.goal import Goal
from torchmedic.records.observation import Cure, Observation, OperatorProfile
from torchmedic.records.program import Mixing, Replays
from torchmedic.records.protocol import load, profile
from torchmedic.records.recording import RecordedCall, RecordedModel, Recording, TimeSpent
from torchmedic.records.run import Variant
from torchmedic.records.runfile import load_run
from torchmedic.report import markdown
from torchmedic.report.assemble import view_of
from torchmedic.workloads.workload import Workload

LAUNCH_SECONDS = 1.0


def model(name, *spans, **fields):
    calls = [
        RecordedCall(name, name.lower(), "forward", 1, thread, start, seconds)
        for thread, (start, seconds) in enumerate(spans)
    ]
    return RecordedModel(name, name, name.lower(), calls, **{"manifest": name, **fields})


def latency(knobs):
    return 0.01 / (2 if knobs.get("graph") else 1) / (1.25 if knobs.get("cache") == 16 else 1)


@pytest.fixture
def doctor(monkeypatch):
    def inspect(worker, workload, knobs):
        return replace(FakeWorker.inspect_model(worker, workload, knobs), structure=workload.name)

    def doctor(models, seconds, times=(), answers=None):
        answers = {load.InspectModel: inspect} | (answers or {})
        launcher = FakeLauncher(latency, answers=answers, rss=1, varying=True)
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
    assert all(part.variant.knobs["graph"] == "on" for part in recipe.models.values())
    # The first model chose the process setting, and the second was measured under it.
    assert recipe.variant.knobs == {"cache": 16}
    assert recipe.models["Small"].verified["speedup"] == pytest.approx(2.5, rel=0.01)
    estimate = run.summary["program"]["estimate"]
    assert estimate["after"] == pytest.approx(5 + 15 / 2.5 + LAUNCH_SECONDS, rel=0.01)
    view = view_of(run)
    assert view.conclusion.startswith("By estimate, the recipe makes the whole program 1.67x")
    assert "2.50x" not in view.conclusion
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


def batches_gain(speedup):
    replays = Replays({"unbatched-calls": Cure("batches", speedup)}, batch_size=64)
    return {profile.TryCures: always(replays)}


def what_to_do(run):
    return markdown.render(view_of(run)).partition("What to do now")[2].partition("###")[0]


@pytest.mark.parametrize(("speedup", "edit_leads"), [(20, True), (2, False)])
def test_the_steps_and_the_headline_begin_with_the_largest_gain(doctor, speedup, edit_leads):
    run = doctor([model("Net", (2, 16))], 20, answers=batches_gain(speedup))
    steps = what_to_do(run)
    assert (steps.index("unbatched-calls") < steps.index("torchmedic run")) == edit_leads
    assert ("unbatched-calls" in view_of(run).conclusion) == edit_leads
    assert "16.0 s, 80% of the program's time" in run.findings[0].message


def test_a_recipe_that_would_slow_the_program_down_is_not_advised(doctor):
    run = doctor([model("Net", (2, 0.5))], 5)
    assert run.summary["program"]["estimate"]["speedup"] < 1
    assert "torchmedic run" not in what_to_do(run) and "Do not use the recipe" in what_to_do(run)


@pytest.mark.parametrize(("seconds", "rules"), [(10, ["copy-heavy"]), (2, [])])
def test_a_models_finding_is_weighed_against_the_whole_program(doctor, seconds, rules):
    copy = OperatorProfile("cat", "net.py:7", kind="copy", seconds=0.005, bytes=1e8)
    seen = always(profile.Profile(Observation(seconds=0.01, operators=[copy]), []))
    run = doctor([model("Net", (2, seconds))], 20, answers={profile.Observe: seen})
    assert [finding.rule for finding in run.findings] == rules
    assert all("25% of the program's time" in finding.message for finding in run.findings)


def test_a_thread_count_that_the_program_sets_is_not_shown_as_part_of_the_recipe(doctor):
    net = model("Net", (2, 10))
    net.calls = [replace(call, threads=16, sets_threads=True) for call in net.calls]
    page = markdown.render(view_of(doctor([net], 20)))
    recipe = page.partition("#### The recipe")[2].partition("What was wrong")[0]
    assert "graph" in recipe and "threads" not in recipe


def test_memory_is_judged_on_the_programs_own_run(doctor):
    net = model("Net", *((start, 0.5) for start in range(40)))
    net.calls = [replace(call, memory=int(5e8 + 1e7 * call.start)) for call in net.calls]
    page = markdown.render(view_of(doctor([net], 41)))
    assert "still growing at its last calls" in page and "stopped growing" not in page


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
    time, _ = timeline.account(Recording("server", 0.0, 60.0, True, models, times))
    assert time["models"] == {"First": 2.0, "Second": 1.0}
    assert (time["startup"], time["rest"], time["waiting"]) == (1.0, 1.0, 55.0)


@pytest.mark.parametrize(
    ("as_it_is", "recipe", "shown", "fails", "note"),
    [
        (True, False, True, True, None),
        (True, False, False, False, "do not show whether"),
        (True, True, True, False, "as it is does that too"),
        (False, True, True, True, None),
        (False, False, True, False, None),
    ],
)
def test_check_fails_on_mixed_samples_and_blames_a_recipe_only_for_its_own(
    as_it_is, recipe, shown, fails, note
):
    def mixing(worker):
        return Mixing("neighbours", 0.1, None, shown) if as_it_is or worker.knobs else None

    launcher = FakeLauncher(latency, answers={profile.FindMixing: mixing})
    recording = Recording("python job.py", 0.0, 5, False, [model("Net", (2, 1))])
    with launcher.session() as session:
        workload = Workload("recorded:net", label="Net")
        session.finish(session.add_result(workload, {}, "check"))
        check_samples(session, recording, workload, Variant({"fuse": "on"}) if recipe else None)
    assert failed(session.run) == fails
    assert [note in text for text in session.run.notes] == ([True] if note else [])
