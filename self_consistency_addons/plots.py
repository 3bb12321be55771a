"""`--plot`: accuracy against the size of the vote, and against its cost."""

from __future__ import annotations

import math
import textwrap
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from self_consistency import Json, Plan, Result, UserError, clip, counted, data_and_type, printable, title
from self_consistency_addons.comparison import ComparedRun, Comparison
from self_consistency_addons.extras import require_extra
from self_consistency_addons.stopping_report import THRESHOLDS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


COLUMN = 3.4  # inches: a figure fills one column of a paper, with its panels stacked
GREEDY_PLACE = 0.45  # on the axis of N
MARKERS = "os^Dv<>PX*"
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def check_plot_path(path: str | Path | None) -> None:
    require_extra("--plot", "matplotlib", "plot")
    if path and (Path(path).suffix.lower() not in (".png", ".svg", ".pdf") or not Path(path).parent.is_dir()):
        raise UserError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, not {path}")


def draw_run(result: Result, figure: Figure) -> str:
    """Returns the title. pass@N has a panel of its own, since on one scale it would flatten the vote."""
    if not (result["majority"] and result["stopping"]):
        raise UserError("--plot needs gold answers and full pools, without early stopping")
    votes, best = figure.subplots(2, sharex=True, height_ratios=[5, 2])
    ns, entries, stops = result["vote_sizes"], result["majority"].values(), result["stopping"]
    lower, upper = zip(*(entry["ci"] for entry in entries), strict=True)
    votes.plot(ns, [entry["accuracy"] for entry in entries], "o-", color=COLOURS[0], label="maj@N")
    votes.fill_between(ns, lower, upper, color=COLOURS[0], alpha=0.15, linewidth=0, label="95% interval")
    if result["greedy"]:
        votes.axhline(result["greedy"]["accuracy"], color="0.35", linestyle="--", label="greedy")
    points = [stop["samples"] for stop in stops], [stop["accuracy"] for stop in stops]
    votes.plot(*points, "^", color=COLOURS[1], label=f"early stop, P {THRESHOLDS[0]} to {THRESHOLDS[-1]}")
    votes.set(ylabel="Accuracy, %")
    if tokens := result["cost"] and result["cost"][str(ns[0])]["tokens"]:
        each = tokens / ns[0] / result["problems"]
        above = votes.secondary_xaxis("top", (lambda n: np.multiply(n, each), lambda t: np.divide(t, each)))
        above.set_xlabel("Generated tokens per problem")
    best.plot(ns, [entry["pass"] for entry in entries], "s:", color=COLOURS[2])
    best.set(xlabel="Samples per problem, N", ylabel="pass@N, %", xlim=(0, None))
    best.locator_params(axis="x", integer=True, nbins=6, steps=[1, 2, 5, 10])
    extent = counted(result["problems"] + result["unfinished"], "problem")
    if result["unfinished"]:
        extent = f"{result['problems']:,} of {extent}"
    return f"{clip(title(result).rpartition('/')[2], 40)}, {extent}\n{data_and_type(result)}"


def draw_votes(axes: Axes, run: ComparedRun, scale: float, style: Json) -> None:
    """A run's maj@N and its whole vote, with their intervals, at N times `scale`."""
    points = {float(n): (accuracy, *run["majority_ci"][n]) for n, accuracy in run["majority"].items()}
    points[run["samples"]] = run["vote"]["accuracy"], *run["vote"]["ci"]
    accuracy, lower, upper = np.array(list(points.values())).T
    xs = np.array(list(points)) * scale
    axes.plot(xs, accuracy, label=printable(run["name"]), **style)
    axes.vlines(xs, lower, upper, color=style["color"], linewidth=0.6, alpha=0.6)


def draw_comparison(result: Comparison, figure: Figure) -> str:
    """Returns the title. Tokens get a panel only if the runs' samples differ in length."""
    from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

    runs = result["runs"]
    lengths = [(run["tokens"] or 0) / run["samples"] for run in runs]
    has_tokens = 0 < 1.25 * min(lengths) < max(lengths)
    by_n, *by_tokens = figure.subplots(1 + has_tokens, sharey=True, squeeze=False)[:, 0]
    for index, (run, colour, marker) in enumerate(zip(runs, cycle(COLOURS), cycle(MARKERS))):
        style: Json = {"color": colour, "marker": marker, "markerfacecolor": "white"}
        # Each run is moved a little sideways, so that equal curves and their intervals all show.
        aside = min(1.07, 1.35 ** (1 / len(runs))) ** (index - (len(runs) - 1) / 2)
        draw_votes(by_n, run, aside, style)
        if greedy := run["greedy"]:
            by_n.plot(GREEDY_PLACE * aside, greedy["accuracy"], color=colour, marker=marker)
            by_n.vlines(GREEDY_PLACE * aside, *greedy["ci"], color=colour, linewidth=0.6, alpha=0.6)
        for axes in by_tokens:
            draw_votes(axes, run, lengths[index], style)
    ticks = {GREEDY_PLACE: "greedy"} if any(run["greedy"] for run in runs) else {}
    for n in sorted({n for run in runs for n in (*map(int, run["majority"]), run["pool"])}):
        if n > 1.25 * max(ticks, default=0):
            ticks[n] = str(n)
    by_n.set(xscale="log", xlabel="Samples per problem, N", ylabel="Accuracy, %")
    by_n.set_xticks(list(ticks), list(ticks.values()))
    by_n.minorticks_off()
    for axes in by_tokens:
        axes.set(xscale="log", xlabel="Generated tokens per problem", ylabel="Accuracy, %")
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)),
            major_formatter=ScalarFormatter(),
            minor_formatter=NullFormatter(),
        )
    extent = f" on {counted(result['problems'], 'shared problem')}" if result["problems"] else ""
    return f"maj@N{extent}, with 95% intervals"


def plot(result: Result | Comparison, path: str | Path | None = None) -> Figure:
    """Accuracy against N and against cost, from the result of `analyze` or `compare`."""
    check_plot_path(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    # Publishers refuse Type 3 fonts, and a name with "$" in it is no formula.
    fonts: dict[Any, Any] = {"pdf.fonttype": 42, "text.parse_math": False, "font.size": 7.5}
    with rc_context(fonts | {"lines.markersize": 3.5, "lines.linewidth": 1}):
        figure = Figure(dpi=200, layout="constrained")
        heading = draw_comparison(result, figure) if "runs" in result else draw_run(result, figure)
        for axes in figure.axes:
            axes.yaxis.set_major_formatter(PercentFormatter(1, symbol=""))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.25)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        columns = min(len(labels), 4, max(1, 68 // (7 + max(map(len, labels)))))
        labels = [textwrap.fill(label, 52) for label in labels]
        figure.legend(
            handles, labels, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1
        )
        figure.suptitle(
            "\n".join(textwrap.fill(line, 56) for line in printable(heading).split("\n")), fontsize="medium"
        )
        legend_lines = math.ceil(sum(1 + label.count("\n") for label in labels) / columns)
        figure.set_size_inches(COLUMN, 1.1 + 1.45 * len(figure.axes) + 0.16 * legend_lines)
        if path:
            figure.savefig(path)
    return figure


def check_export(path: Path, plan: Plan | None) -> None:
    check_plot_path(path)
    if plan and plan.early_stop:
        raise UserError("--plot needs full pools: leave out --early-stop")
