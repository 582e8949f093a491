"""A run saved by a release must open, whole, in every later one. Never edit or replace these."""

import csv
import io
import json
from pathlib import Path

import jsonschema
import pytest

from torchmedic.records.runfile import load_run, to_data
from torchmedic.records.runschema import schema
from torchmedic.records.summary import Summary
from torchmedic.report import exports, html, markdown, terminal
from torchmedic.report.assemble import view_of
from torchmedic.report.compare import Limits, compare

DATA = Path(__file__).parents[1] / "data"
PER_REQUEST = ["Memory over requests", "Latency against input size", "Memory against latency"]
# For each file: words of its command's own report, and plots that it must have.
SAVED = {
    "format1-scan": ("320 subnormal", []),
    "format1-check": ("wrong-result", []),
    "format1-bench": ("cache=16", ["Speed-up", *PER_REQUEST]),
    "format1-bench-sparse": (
        "breaks even",
        [f"Sparse break-even in {c}" for c in ("time", "bytes")],
    ),
    "format1-doctor-memory": ("denormal-weights", ["Memory against latency, in the search"]),
    "format1-doctor": ("The recipe needs", ["Speed-up", "Time per layer", *PER_REQUEST]),
    "format1-doctor-program": ("held-out samples", ["Score against speed"]),
}


def holds(whole, part):
    """A later version may add keys, and may drop none."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], item) for key, item in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_every_saved_run_is_tested():
    assert {path.stem for path in DATA.glob("format*.json")} == SAVED.keys()


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_run_validates_and_loads_whole(name):
    data = json.loads((DATA / f"{name}.json").read_text())
    jsonschema.validate(data, schema())
    assert holds(to_data(load_run(DATA / f"{name}.json")), data)


@pytest.mark.parametrize("name", SAVED)
def test_the_type_of_a_summary_has_every_key_that_was_saved(name):
    assert load_run(DATA / f"{name}.json").summary.keys() <= Summary.__annotations__.keys()


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_run_renders_in_each_format(name, capsys):
    run, (words, plots) = load_run(DATA / f"{name}.json"), SAVED[name]
    view = view_of(run)
    terminal.show(view)
    page = html.render(view)
    assert all(words in text for text in (capsys.readouterr().out, markdown.render(view), page))
    assert all(f'<img alt="{title}"' in page for title in plots)
    rows = csv.DictReader(io.StringIO(exports.render_csv(view)))
    assert sorted(row["id"] for row in rows) == sorted(result.id for result in run.results)


@pytest.mark.parametrize("name", [name for name, (_, plots) in SAVED.items() if plots])
def test_a_saved_run_passes_the_gate_against_itself_and_exports_distinct_names(name):
    run = load_run(DATA / f"{name}.json")
    outcome = compare(run, run, Limits(0, 0))
    assert outcome.changes and not outcome.fails and not outcome.differences
    names = [point["name"] for point in json.loads(exports.render_github_benchmark(view_of(run)))]
    assert len(names) == len(set(names))


def test_the_break_even_plot_shows_each_densitys_bytes_against_dense():
    plots = view_of(load_run(DATA / "format1-bench-sparse.json")).plots
    (series,) = next(plot for plot in plots if plot.title.endswith("in bytes")).series
    assert series.x == [0.01, 0.1, 0.6]
    # A float32 value and an int64 column for each entry, and the 257 row starts.
    assert series.y == pytest.approx([3 * x + 257 * 8 / (4 * 256 * 1000) for x in series.x])
