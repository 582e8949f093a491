"""Draws the README's chart: chart.py FOLDER PROGRAMS.md CHART.svg

FOLDER has the timings of run.py, and PROGRAMS.md is what programs.py printed.
"""

import json
import re
import sys
from pathlib import Path

import matplotlib
import tables
from matplotlib.figure import Figure
from suite import EAGER, OURS, WORKS

MODELS = "minilm", "classifier", "vit", "resnet50", "trunk"
COLUMNS, MOST_BARS = 3, 5
GREY, BLUE = "#aab2bd", "#0072b2"
# The program's name and its speed-up, in a row of the first table.
PROGRAM_ROW = re.compile(r"^\| (\w+) \|.*\| ([\d.]+)x \|", re.MULTILINE)


def main(folder: Path, programs: Path, path: Path) -> None:
    rows = PROGRAM_ROW.findall(programs.read_text())[:MOST_BARS]
    panels = {"Whole programs under run": [(name, float(speed), BLUE) for name, speed in rows]}
    for work in (WORKS[key] for key in MODELS):
        timing = json.loads((folder / f"timing-{work.key}-1.json").read_text())
        panels[work.title] = [
            (name, tables.speedup(work, timing, name, EAGER), BLUE if name == OURS else GREY)
            for name in timing
        ]
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle("Speed against plain PyTorch, on one thread, with no loss of precision")
    for index, (title, bars) in enumerate(panels.items(), 1):
        names, speeds, colours = zip(*bars, strict=True)
        axes = figure.add_subplot(len(panels) // COLUMNS, COLUMNS, index)
        axes.bar_label(axes.barh(names, speeds, color=colours), fmt="{:.2f}x", padding=3)
        axes.set_title(title, fontsize=9, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.25 * max(speeds)), ylim=(MOST_BARS - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "peers"}):
        main(*map(Path, sys.argv[1:]))
