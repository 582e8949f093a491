"""The doctor's report as a reader meets it: the order, the steps, and what fits on a screen."""

from dataclasses import asdict, replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from torchmedic.records.coverage import Coverage
from torchmedic.records.run import Finding
from torchmedic.records.runfile import load_run, save_run
from torchmedic.report import markdown, terminal
from torchmedic.report.assemble import view_of
from torchmedic.report.view import Heading, Steps, Table, View

SAVED = Path(__file__).parents[1] / "data" / "format1-doctor.json"
LONG_NAME = "model.backbone.conv_encoder.model.layer4.2.attention.self.query_projection"


def doctor_run(knobs=None, environment=None, **summary):
    run = load_run(SAVED)
    if knobs is not None:
        run.recipe["knobs"] = knobs
        run.summary["environment"] = environment or {}
    run.summary |= summary
    return run


def steps_of(run):
    return next(block.steps for block in view_of(run).blocks if isinstance(block, Steps))


def test_the_four_questions_are_answered_in_order():
    assert [
        block.title for block in view_of(doctor_run()).blocks if isinstance(block, Heading)
    ] == [
        "What you gain",
        "What was wrong",
        "How far it was checked",
        "What to do now",
    ]


def test_the_title_of_a_model_that_takes_only_text_names_no_shapes():
    assert view_of(doctor_run(inputs=[])).title == "doctor net.py:build, 1 thread"


def test_the_counts_and_what_is_unverified_stand_right_under_the_headline(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    covered = Coverage(real_calls=90, real_calls_checked=40, probes=7, empty=3)
    run = doctor_run(coverage=asdict(covered))
    run.notes.append("Not probed: batch 2, which the model refuses.")
    terminal.show(view_of(run))
    printed = capsys.readouterr().out
    under_the_headline = printed.splitlines()[2]
    for words in ("40 of your 90 real calls", "7 generated probes", "On 3 of", "Not probed: batch"):
        assert words in under_the_headline and printed.count(words) == 1


def test_a_preloaded_allocator_is_installed_first_and_apply_and_run_are_both_steps():
    run = doctor_run({"fuse": "on", "allocator": "jemalloc"}, {"LD_PRELOAD": "libjemalloc.so.2"})
    install, apply, start = steps_of(run)
    assert install.code[0].startswith("apt-get install libjemalloc2")
    assert apply.code[-1] == "model = torchmedic.apply(model, 'torchmedic.toml')"
    assert start.code == ["torchmedic run torchmedic.toml -- python your_script.py"]
    assert start.alternative.code == ["ENV LD_PRELOAD=libjemalloc.so.2"]
    tokens = MarkdownIt().parse(markdown.render(view_of(run)))
    assert [token.info for token in tokens if token.type == "list_item_open"] == ["1", "2", "3"]
    assert [token.level for token in tokens if token.type == "fence"] == [2] * 4


@pytest.mark.parametrize(
    ("knobs", "environment", "first_word"),
    [({"fuse": "on"}, {}, "import"), ({"cache": 16}, {"LRU_CACHE_CAPACITY": "16"}, "torchmedic")],
)
def test_only_the_step_that_the_recipe_needs_is_given(knobs, environment, first_word):
    (step,) = steps_of(doctor_run(knobs, environment))
    assert step.code[0].split()[0] == first_word


def test_a_fix_in_the_users_code_is_a_step_too():
    run = doctor_run({})
    run.findings.append(Finding("copy-heavy", "", {}, "cat takes 50%.\nFix: allocate once."))
    (step,) = steps_of(run)
    assert "copy-heavy" in step.text


def test_the_search_is_shown_only_when_asked_for(cli):
    save_run(doctor_run(), Path("run.json"))
    assert "allocator=mimalloc" not in cli("report", "run.json").stdout
    assert "allocator=mimalloc" in cli("report", "run.json", "--verbose").stdout


@pytest.mark.parametrize("width", [80, 120])
def test_no_name_or_figure_is_split_and_no_line_is_too_long(width, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    run = doctor_run()
    for rows in run.summary["layers"].values():
        for row in rows:
            row["module"] = LONG_NAME[: 70 - len(row["module"])] + row["module"]
    run.findings.append(Finding("slow-kernel", "", {}, f"{LONG_NAME} takes 12.5 ms; " * 9))
    view = view_of(run).in_detail()
    terminal.show(view)
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= width
    tables = [block for block in view.blocks if isinstance(block, Table)]
    words = {
        word for table in tables for row in table.rows for cell in row for word in cell.split()
    }
    assert LONG_NAME in words and all(word in printed for word in words)
    assert printed.count("12.5 ms") == 9


def test_a_name_that_is_wider_than_the_terminal_stays_whole(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    terminal.show(View("t", "c", [Table("", ["layer", "time"], [[LONG_NAME, "1.00 ms"]])]))
    assert capsys.readouterr().out.split("\n")[-3:-1] == [f"  {LONG_NAME}", "    time: 1.00 ms"]


@pytest.mark.parametrize(
    ("size", "title"), [(10**8, "Memory over requests"), (0, "Time per layer")]
)
def test_the_plot_behind_the_main_finding_comes_first(size, title):
    finding = Finding("shape-churn", None, {}, "grows", {"cost": {"bytes": size}})
    run = replace(doctor_run(goal="latency"), findings=[finding])
    assert view_of(run).plots[0].title == title
