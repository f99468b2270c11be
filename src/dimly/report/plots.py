"""Draw the report's plots, as inline SVG that is narrow enough for a phone."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

BLUE, GREY = "#2563a8", "#8a8f98"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "dimly",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "legend.frameon": False,
}
# A plot against the diagonal is thinned to at most this many points.
MAX_POINTS = 600


def _render_svg(draw: Callable[[Any], None], height: float = 3.2) -> str:
    """Call `draw` on the axes of a new figure, `height` inches high, and return the figure as inline SVG."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, so a glyph that matplotlib's own font lacks does not matter.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure, buffer = Figure(figsize=(4.4, height), layout="constrained"), io.StringIO()
        draw(figure.subplots())
        figure.savefig(
            buffer, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    # Replace blue and black with the page's CSS colours, so that the plot works in dark mode too.
    svg = buffer.getvalue()[buffer.getvalue().index("<svg") :]
    return re.sub(
        rf'(?<=: )({BLUE}|#000000)(?=[;"])', lambda match: "var(--accent)" if match[0] == BLUE else "currentColor", svg
    )


def _shorten(name: object) -> str:
    """Return a name as at most 26 printable characters, for an axis or a legend."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    return text if len(text) <= 26 else text[:25] + "…"


def _plot_intervals(
    names: Sequence[object],
    middle: Any,
    lower: Any,
    upper: Any,
    label: str,
    marks: Any = None,
    is_share: bool = True,
    shows_zero: bool = False,
) -> str:
    """Plot an estimate with its interval for each name, from top to bottom.

    `marks` adds the majority vote's accuracy. With `is_share` the axis is in percent. Otherwise `shows_zero` draws a
    line at 0.
    """

    def draw(axes: Any) -> None:
        """Draw a point and an interval for each name."""
        places = np.arange(len(names))[::-1]
        axes.hlines(places, lower, upper, colors=BLUE, alpha=0.45, linewidth=3)
        axes.scatter(middle, places, c=BLUE, zorder=3, s=22)
        if marks is not None:
            axes.scatter(marks, places, marker="|", c="black", s=50, label="the majority vote, on the same rows")
            axes.figure.legend(loc="outside upper right")
        axes.set_yticks(places, [_shorten(name) for name in names])
        axes.set(xlabel=label, ylim=(-0.7, len(names) - 0.3))
        axes.locator_params(axis="x", nbins=5)
        if is_share:
            axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))
        elif shows_zero:
            axes.axvline(0, color=GREY, linewidth=1)

    return _render_svg(draw, 0.9 + 0.22 * len(names) + 0.25 * (marks is not None))


def _plot_against_diagonal(table: Any, series: str, x: str, y: str, labels: tuple[str, str], joined: bool) -> str:
    """Plot column `y` against column `x` with the line y = x, in a colour for each value of column `series`.

    `labels` names the two axes. With `joined`, the points of a series are connected.
    """

    def draw(axes: Any) -> None:
        """Draw each series against the diagonal."""
        sample, handles, names = table.iloc[:: 1 + len(table) // MAX_POINTS | 1], [], []
        for name, part in sample.groupby(series, sort=False):
            handles += axes.plot(
                part[x], part[y], "o-" if joined else "o", markersize=3.5, alpha=0.9 if joined else 0.6
            )
            names.append(_shorten(name))
        ends = [sample[[x, y]].min(axis=None), sample[[x, y]].max(axis=None)]
        axes.plot(ends, ends, color=GREY, linewidth=1, zorder=0)
        axes.set(xlabel=labels[0], ylabel=labels[1])
        if len(names) <= 10:
            axes.legend(handles, names, fontsize=8, ncols=1 + len(names) // 6, handletextpad=0.3, columnspacing=0.6)

    return _render_svg(draw)


def accuracy(table: Any) -> str:
    """Plot each line's accuracy with its 95% interval."""
    return _plot_intervals(
        table.index, table["accuracy"], table["lower"], table["upper"], "accuracy, with its 95% interval"
    )


def voters(table: Any) -> str | None:
    """Plot the accuracy of the 20 most active voters, or return None if no accuracy is known."""
    table = table.dropna(subset="accuracy").sort_values("count", ascending=False, kind="stable").head(20).sort_index()
    if not len(table):
        return None
    accuracy = table["accuracy"], table["lower"], table["upper"]
    return _plot_intervals(
        table["annotator"], *accuracy, "accuracy on the rows that each answered", table["majority_accuracy"]
    )


def shares(table: Any) -> str:
    """Plot the first 30 class shares of a table from `Diagnosis.shares`, with their 95% ranges."""
    top = table.head(30)
    names = top["class"] if table["group"].nunique() == 1 else top["group"].map("{}: ".format) + top["class"].map(str)
    return _plot_intervals(names, top["adjusted"], top["lower"], top["upper"], "share, with its 95% range")


def group_shares(table: Any) -> str:
    """Plot each group's reported class shares against the predicted ones."""
    return _plot_against_diagonal(table, "class", "predicted", "reported", ("predicted share", "reported share"), False)


def calibration(table: Any) -> str:
    """Plot a reliability diagram, with a curve for each source."""
    labels = "predicted probability of an answer", "observed frequency"
    return _plot_against_diagonal(table, "source", "predicted", "observed", labels, True)


def cluster_map(points: Any) -> str:
    """Plot the rows in two dimensions, with a colour and a number for each cluster."""

    def draw(axes: Any) -> None:
        """Draw the points in a colour for each cluster."""
        for cluster, part in points.groupby("cluster"):
            axes.plot(
                part["x"],
                part["y"],
                ".",
                color=matplotlib.colormaps["tab20"]((2 * cluster + cluster // 10) % 20),
                markersize=3,
            )
            axes.annotate(str(cluster), (part["x"].median(), part["y"].median()), weight="bold", ha="center")
        axes.set(xticks=[], yticks=[])

    return _render_svg(draw, 3.8)


def effects(table: Any, what: str) -> str:
    """Plot the first 30 effects with their 95% intervals, and a line at zero.

    The table's four columns are the name, the estimate, and its lower and upper limits. `what` labels the axis.
    """
    names, middle, lower, upper = (column for _, column in table.head(30).items())
    return _plot_intervals(
        names, middle, lower, upper, f"{what}, with its 95% interval", is_share=False, shows_zero=True
    )


def leaderboard(table: Any, what: str, is_share: bool) -> str:
    """Plot the estimates of the first 40 systems with their 95% intervals. `what` labels the axis."""
    top = table.head(40)
    label = f"{what}, with its 95% interval"
    return _plot_intervals(top.index, top["estimate"], top["lower"], top["upper"], label, is_share=is_share)


def accuracy_by_cost(curves: Any) -> str | None:
    """Plot each option's forecast accuracy and range against the money spent, or return None if there is none.

    The cost axis is logarithmic, since prices differ by orders of magnitude.
    """
    if not (paid := curves["cost"][curves["cost"] > 0]).size:
        return None

    def draw(axes: Any) -> None:
        """Draw each option's forecast accuracy against its cost."""
        handles, names = [], []
        for name, curve in list(curves.groupby("option", sort=False))[:8]:
            handles += axes.plot(curve["cost"], curve["accuracy"], marker="o", markevery=[-1], markersize=4)
            axes.fill_between(curve["cost"], curve["lower"], curve["upper"], alpha=0.12, linewidth=0)
            names.append(_shorten(name))
        axes.set_xscale(
            "symlog",
            linthresh=10 ** np.floor(np.log10(curves.groupby("option")["cost"].max().clip(paid.min()).min() / 3)),
        )
        axes.xaxis.set_major_formatter(FuncFormatter(lambda cost, _: f"{cost:g}"))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))
        axes.set(xlabel="money spent", ylabel="forecast accuracy of the labels", xlim=(0, None))
        axes.figure.legend(handles, names, loc="outside upper center", ncols=3, fontsize=8)

    return _render_svg(draw)
