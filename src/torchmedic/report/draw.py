"""A plot as SVG."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence

import matplotlib.style
from matplotlib import axis as mpl_axis
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchmedic.core.units import GIB, KIB, MIB
from torchmedic.records.noise import MARGIN
from torchmedic.report import phrases
from torchmedic.report.terminal import printable
from torchmedic.report.view import Axis, Bars, Chart, Plot, Speedups

_GREY, _BLUE, _RED = "#7d8794", "#0072b2", "#d55e00"
# After grey for the baseline, Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = (_GREY, _BLUE, _RED, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^DvP*X<>"
_STYLE = {
    "svg.fonttype": "none",  # The browser sets the text, so a name in any script shows.
    "svg.hashsalt": "torchmedic",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ee",
    "legend.frameon": False,
}
_MULTIPLES: dict[str, list[tuple[str, float]]] = {
    "s": [("s", 1), ("ms", 1e-3), ("µs", 1e-6)],
    "B": [("GiB", GIB), ("MiB", MIB), ("KiB", KIB), ("bytes", 1)],
    "%": [("%", 0.01)],
}
# Each point costs about a hundred bytes of the page.
_MOST_POINTS = 1500
# An interval from a few noisy blocks can be so wide that all others would vanish beside it.
_WIDEST = 2.0
# An axis spans at least this share of its values, so that noise does not look like a change.
_NARROWEST = 0.15
_LONGEST_LABEL = 90
_INCHES = (9, 3.4)
# The characters in one line of a name.
_ROW_WIDTH, _LEGEND_WIDTH = 40, 30


def svg(plot: Plot) -> str:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=_INCHES, layout="constrained")
        axes = figure.subplots()
        if isinstance(plot, Chart):
            _chart(figure, axes, plot)
        elif isinstance(plot, Bars):
            _bars(figure, axes, plot)
        else:
            _speedups(figure, axes, plot)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type"]))
    return text.getvalue()


def _label(name: str, width: int) -> str:
    """A very long name loses its middle, since names differ most at their ends."""
    name = " ".join(printable(name).split())
    if len(name) > _LONGEST_LABEL:
        name = f"{name[: _LONGEST_LABEL // 3]}…{name[-2 * _LONGEST_LABEL // 3 :]}"
    return textwrap.fill(name, width)


def _number(value: float, _: object = None) -> str:
    return (
        f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" if value >= 1e-4 else f"{value:g}"
    )


def _scale(drawn: mpl_axis.Axis, axis: Axis, values: Iterable[float]) -> float:
    """Label the axis, and return the multiple of the unit that it counts in."""
    top = max(values, default=0)
    multiples = _MULTIPLES.get(axis.unit, [(axis.unit, 1)])
    unit, scale = next((pair for pair in multiples if top >= 2 * pair[1]), multiples[-1])
    drawn.set_label_text(f"{axis.label}, {unit}" if unit else axis.label)
    drawn.set_major_formatter(ticker.FuncFormatter(_number))
    return scale


def _log_ticks(drawn: mpl_axis.Axis) -> None:
    low, high = drawn.get_view_interval()
    if high < 5 * low:
        drawn.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif high < 2000 * low:
        drawn.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    drawn.set_minor_locator(ticker.NullLocator())


def _chart(figure: Figure, axes: Axes, plot: Chart) -> None:
    axes.set(xscale="log" if plot.x.log else "linear", yscale="log" if plot.y.log else "linear")
    across = _scale(axes.xaxis, plot.x, (x for series in plot.series for x in series.x))
    up = _scale(axes.yaxis, plot.y, (y for series in plot.series for y in series.y))
    lines = []
    for series, colour, marker in zip(plot.series, itertools.cycle(_COLOURS), _MARKERS):
        step, few = math.ceil(len(series.x) / _MOST_POINTS), len(series.x) < 15
        step = 1 if plot.joined else step  # A line is simplified without losing its peaks.
        lines += axes.plot(
            [x / across for x in series.x[::step]],
            [y / up for y in series.y[::step]],
            color=colour,
            linestyle="-" if plot.joined else "",
            marker=marker if few or not plot.joined else "",
            markersize=7 if few else 3.5,
            markeredgewidth=0,
            alpha=1 if few or plot.joined else 0.6,
        )
    if plot.level is not None:
        axes.axhline(plot.level / up, color="black", linewidth=1, linestyle="--")
    for drawn, axis in [(axes.xaxis, plot.x), (axes.yaxis, plot.y)]:
        low, high = drawn.get_view_interval()
        if axis.log:
            _log_ticks(drawn)
        elif axis.fine:
            drawn.set_major_formatter(ticker.StrMethodFormatter("{x:.7g}"))
        elif (spare := (_NARROWEST * high - (high - low)) / 2) > 0:
            axes.set(**{"xlim" if drawn is axes.xaxis else "ylim": (low - spare, high + spare)})
    axes.grid()
    _legend(figure, lines, [series.name for series in plot.series])


def _legend(figure: Figure, marks: Sequence[Artist], names: list[str]) -> None:
    figure.legend(marks, [_label(name, _LEGEND_WIDTH) for name in names], loc="outside right upper")


def _rows(figure: Figure, axes: Axes, names: list[str], height: float) -> None:
    labels = [_label(name, _ROW_WIDTH) for name in names]
    tallest = max(label.count("\n") for label in labels)
    figure.set_figheight(0.7 + len(names) * max(height, 0.22 + 0.15 * tallest))
    axes.set_yticks(range(len(names)), labels)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _bars(figure: Figure, axes: Axes, plot: Bars) -> None:
    scale = _scale(axes.xaxis, plot.x, (x or 0 for group in plot.groups.values() for x in group))
    thickness, bars = 0.8 / len(plot.groups), []
    for index, (values, colour) in enumerate(zip(plot.groups.values(), _COLOURS, strict=False)):
        places = [row - 0.4 + (index + 0.5) * thickness for row in range(len(values))]
        bars.append(
            axes.barh(places, [(x or 0) / scale for x in values], thickness, color=colour)[0]
        )
    _rows(figure, axes, plot.names, 0.15 * len(plot.groups))
    _legend(figure, bars, list(plot.groups))


def _speedups(figure: Figure, axes: Axes, plot: Speedups) -> None:
    comparisons = [comparison for _, comparison in plot.rows]
    points = [1.0, *(comparison.speedup for comparison in comparisons)]
    ends = points + [end for c in comparisons for end in (c.low, c.high) if end]
    left, right = max(min(ends), min(points) / _WIDEST), min(max(ends), max(points) * _WIDEST)
    axes.set(xscale="log", xlim=(left / 1.08, right * 1.08), xlabel="times as fast")
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(_number))
    _log_ticks(axes.xaxis)
    axes.axvspan(1 - MARGIN, 1 + MARGIN, color="#dde2e8", linewidth=0)
    axes.axvline(1, color=_GREY, linewidth=0.8)
    for row, comparison in enumerate(comparisons):
        colour = {"faster": _BLUE, "slower": _RED}.get(comparison.verdict, _GREY)
        if comparison.low and comparison.high:
            axes.plot([comparison.low, comparison.high], [row, row], color=colour, linewidth=2)
        fill = colour if comparison.launches > 1 else "white"
        axes.plot(comparison.speedup, row, "o", color=colour, markerfacecolor=fill)
    _rows(figure, axes, [name for name, _ in plot.rows], 0.26)
    figures = axes.secondary_yaxis("right")
    texts = [phrases.speedup(vars(comparison)) for comparison in comparisons]
    figures.set_ticks(range(len(comparisons)), texts)
    figures.tick_params(length=0)
    figures.spines["right"].set_visible(False)
