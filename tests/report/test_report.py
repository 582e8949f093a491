import csv
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from runs import run_of, timed

from torchmedic import TorchmedicError
from torchmedic.core.units import MIB
from torchmedic.engine.settings import parse_settings
from torchmedic.records.run import Finding, Result
from torchmedic.records.runfile import load_run, save_run
from torchmedic.report import draw, exports, html, markdown, terminal
from torchmedic.report.assemble import view_of
from torchmedic.report.view import Step, Steps, Table, Text, View

NAMES = [
    "<script>document.title='ran'</script><img src=x>",
    "[bold red]a[/] [b](http://localhost/c) ![d](e)",
    "a|b *c* _d_ `e` ``` ~~f~~ $\\frac$ &amp; \\",
    '=1+2,"层"',
    "# 1. head",
    "- item",
]


def full_run(name="net"):
    """One with the data for every plot that needs no particular study."""
    sizes, curve = [100, 400, 200], [510 * MIB, 520 * MIB, 515 * MIB]
    old = timed("r0", [[0.02, 0.08, 0.05]], None, name, 520, elements=sizes, rss=curve)
    new = timed("r1", [[0.01, 0.04, 0.025]], {"fuse": name}, name, 400, elements=sizes, rss=curve)
    layers = {
        "before": [{"module": "a", "seconds": 0.01}, {"module": name, "seconds": 0.04}],
        "after": [{"module": name, "seconds": 0.02}],
    }
    layers = {side: [row | {"type": "T"} for row in rows] for side, rows in layers.items()}
    failed = Result("r2", name, knobs={"x": 1}, status="failed", reason=name)
    finding = Finding("wrong-result", name, {}, name)
    return run_of(old, new, failed, findings=[finding], notes=[name], summary={"layers": layers})


def test_each_plot_holds_the_runs_own_figures():
    plots = {plot.title: plot for plot in view_of(full_run()).plots}
    ((label, comparison),) = plots["Speed-up"].rows
    assert (label, comparison.speedup) == ("fuse=net", pytest.approx(2))
    assert plots["Time per layer"].names == ["net (T)", "a (T)"]
    assert plots["Time per layer"].groups == {"before": [0.04, 0.01], "after": [0.02, None]}
    memory = plots["Memory over requests"].series[0]
    assert (memory.x, memory.y) == ([1, 2, 3], [510 * MIB, 520 * MIB, 515 * MIB])
    sizes = plots["Latency against input size"].series[1]
    assert (sizes.name, sizes.x, sizes.y) == ("fuse=net", [100, 400, 200], [0.01, 0.04, 0.025])
    trade = [(*series.x, *series.y) for series in plots["Memory against latency"].series]
    assert trade == [(pytest.approx(0.05), 520 * MIB), (pytest.approx(0.025), 400 * MIB)]


def test_a_plot_labels_its_units_and_draws_names_as_text():
    name = "$x^$ <b>层\x1b"
    plot = next(plot for plot in view_of(full_run(name)).plots if plot.title == "Time per layer")
    words = set(ElementTree.fromstring(draw.svg(plot)).itertext())
    assert {"$x^$ <b>层\\x1b (T)", "time in one request, ms", "40"} <= words


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_in_markdown(name):
    blocks = [Table(name, [name], [[name]]), Text("", [name]), Text("", [name], code=True)]
    text = markdown.render(View(name, name, blocks))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    inline = [token.children for token in tokens if token.type == "inline"]
    assert ["".join(child.content for child in children) for children in inline] == [name] * 6
    kinds = {child.type for children in inline for child in children}
    assert kinds == {"text", "strong_open", "strong_close"}
    assert tokens[-1].content == name + "\n"


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_on_a_terminal_and_in_csv(name, capsys):
    view = view_of(full_run(name + "\x1b[2J"))
    terminal.show(view)
    assert name + "\\x1b[2J" in capsys.readouterr().out
    row = next(csv.DictReader(io.StringIO(exports.render_csv(view))))
    assert row["workload"] == "'" * (name[0] in "=-") + name + "\\x1b[2J"


def test_csv_has_a_row_for_each_result_in_seconds_and_bytes():
    old, new, failed = csv.DictReader(io.StringIO(exports.render_csv(view_of(full_run()))))
    assert (float(old["latency_mean"]), int(old["rss_peak"])) == (pytest.approx(0.05), 520 * MIB)
    assert (new["baseline"], float(new["speedup"])) == ("r0", pytest.approx(2))
    assert (failed["status"], failed["latency_mean"], failed["speedup"]) == ("failed", "", "")


def test_github_benchmark_tracks_the_doctors_two_sides_under_names_that_outlive_a_recipe():
    before, after = timed("r1", [[0.019], [0.020], [0.021]]), timed("r2", [[0.01]], {"fuse": "on"})
    recipe = {"knobs": after.knobs, "baseline": "r1", "candidate": "r2"}
    run = run_of(timed("r0", [[9.0]]), before, after, command="doctor", recipe=recipe)
    points = json.loads(exports.render_github_benchmark(view_of(run)))
    assert all(list(point) == ["name", "value", "unit", "range", "extra"] for point in points)
    assert [tuple(point.values())[:4] for point in points] == [
        ("net, before: latency_mean", pytest.approx(0.02), "s", "± 0.00249"),
        ("net, before: rss_peak", 500 * MIB, "B", ""),
        ("net, after: latency_mean", 0.01, "s", ""),
        ("net, after: rss_peak", 500 * MIB, "B", ""),
    ]
    with pytest.raises(TorchmedicError, match="no time or memory to track"):
        exports.render_github_benchmark(view_of(run_of(Result("r0", "net"))))


@pytest.mark.parametrize("command", ["doctor", "bench", "check", "scan", "../later"])
def test_a_run_with_only_the_required_keys_renders(command):
    metrics = {"latency_p50": {"value": 0.012, "unit": "s"}}
    result = {"workload": "net", "params": {}, "knobs": {}, "status": "ok", "metrics": metrics}
    pair = {"baseline": "r0", "candidate": "r1"}
    data = {"format": 1, "command": command, "complete": True, "machine": {}, "findings": []}
    data |= {
        "results": [result | {"id": id} for id in pair.values()],
        "recipe": pair | {"knobs": {}},
    }
    data["comparisons"] = [pair | {"speedup": 1.7, "low": 1.6, "high": 1.8, "verdict": "faster"}]
    Path("run.json").write_text(json.dumps(data))
    assert "1.70x (1.60 to 1.80)" in html.render(view_of(load_run(Path("run.json"))))


def test_the_pages_path_is_checked_before_the_run():
    with pytest.raises(TorchmedicError, match=r"--html 'no/page\.html': the folder"):
        parse_settings(html="no/page.html")
    with pytest.raises(TorchmedicError, match="would overwrite the file of --json"):
        parse_settings(html="run", json="run")


def test_the_command_writes_utf8_in_any_locale_and_suggests_a_format(cli):
    save_run(full_run("层"), Path("run.json"))
    latin = os.environ | {"PYTHONIOENCODING": "latin-1"}
    assert "层" in cli("report", "run.json", "--format", "csv", env=latin).stdout
    mistyped = cli("report", "run.json", "--format", "htm")
    assert mistyped.returncode == 2 and "did you mean 'html'?" in mistyped.stderr


# The report allows no script, so this page looks into it from outside.
INSPECTOR = """<meta charset="utf-8"><output></output><script>
function inspect(frame) {
  const page = frame.contentDocument;
  page.querySelectorAll("details").forEach(part => { part.open = true; });
  document.querySelector("output").textContent = JSON.stringify({
    first: page.querySelector("h1").textContent,
    top: page.querySelector("h1").getBoundingClientRect().top,
    drawn: [...page.images].map(image => [image.alt, image.naturalWidth > 0]),
    scripts: page.scripts.length,
    links: [...page.querySelectorAll("[src], [href]")].map(e => (e.src || e.href).slice(0, 5)),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    firstPlot: page.images[0].getBoundingClientRect().top,
    clipped: [...page.querySelectorAll("table, pre, td")].filter(
      e => e.scrollWidth > e.clientWidth + 1
        || e.getBoundingClientRect().right > page.documentElement.clientWidth
    ).length,
    text: page.body.textContent,
  });
}
</script><iframe src="page.html" width="WIDTH" onload="inspect(this)"></iframe>"""


@pytest.mark.parametrize("width", [400, 1200])
def test_in_a_browser_the_page_leads_with_a_plot_clips_nothing_and_loads_nothing(width):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("chromium is not on PATH")
    view = view_of(full_run(" ".join(NAMES)))
    command = Step("Run it:", ["torchmedic run " + "a/long/path/" * 20])
    view = replace(view, blocks=[*view.blocks, Steps("", [command])])
    Path("page.html").write_text(html.render(view), encoding="utf-8")
    Path("inspector.html").write_text(INSPECTOR.replace("WIDTH", str(width)))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={Path('profile').resolve()}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [browser, *flags, Path("inspector.html").resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    seen = json.loads(unescape(re.search("<output>(.*)</output>", dom, re.DOTALL)[1]))
    assert seen["first"] == view.conclusion and seen["top"] < 100
    assert seen["firstPlot"] < 400 and seen["clipped"] == 0
    assert seen["drawn"] == [[plot.title, True] for plot in view.plots] and len(view.plots) == 5
    assert (seen["scripts"], set(seen["links"]), seen["overflow"]) == (0, {"data:"}, 0)
    assert all(name in seen["text"] for name in NAMES)
