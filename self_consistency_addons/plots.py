"""`--plot`: accuracy against the size of the vote, and against its cost."""

from __future__ import annotations

from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from self_consistency import (
    Export,
    Plan,
    Result,
    UserError,
    clip,
    contrast,
    counted,
    data_and_type,
    printable,
    title,
)
from self_consistency_addons.comparison import Comparison, run_label
from self_consistency_addons.extras import require_extra
from self_consistency_addons.stopping_report import THRESHOLDS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def check_plot_path(path: str | Path | None) -> None:
    require_extra("--plot", "matplotlib", "plot")
    if path and (Path(path).suffix.lower() not in (".png", ".svg", ".pdf") or not Path(path).parent.is_dir()):
        raise UserError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, not {path}")


def draw_run(result: Result, by_n: Axes, by_cost: Axes) -> tuple[str, bool]:
    """Returns the title, and whether the cost is in tokens."""
    if not (result["majority"] and result["stopping"]):
        raise UserError("--plot needs gold answers and full pools, without early stopping")
    ns, entries = np.array(result["vote_sizes"]), result["majority"].values()
    tokens = result["cost"][str(ns[0])]["tokens"] if result["cost"] else None
    per_sample = tokens / ns[0] / result["problems"] if tokens else 1
    accuracy = [entry["accuracy"] for entry in entries]
    lower, upper = zip(*(entry["ci"] for entry in entries), strict=True)
    for axes, xs in ((by_n, ns), (by_cost, ns * per_sample)):
        axes.plot(xs, accuracy, "o-", color=COLOURS[0], label="maj@N")
        axes.fill_between(xs, lower, upper, color=COLOURS[0], alpha=0.15, linewidth=0, label="95% interval")
        if result["greedy"]:
            axes.axhline(result["greedy"]["accuracy"], color="0.35", linestyle="--", label="greedy")
    by_n.plot(ns, [entry["pass"] for entry in entries], "s:", color=COLOURS[2], label="pass@N")
    stops = result["stopping"]
    samples = [(stop["token_share"] or 0) * result["pool"] if tokens else stop["samples"] for stop in stops]
    label = f"early stopping,\nconfidence {THRESHOLDS[0]} to {THRESHOLDS[-1]}"
    stopped = [stop["accuracy"] for stop in stops]
    by_cost.plot(np.multiply(samples, per_sample), stopped, "^-", color=COLOURS[1], label=label)
    extent = counted(result["problems"] + result["unfinished"], "problem")
    if result["unfinished"]:
        extent = f"{result['problems']:,} of {extent}"
    return f"{title(result)}, {extent}\n{data_and_type(result)}", bool(tokens)


def draw_comparison(result: Comparison, by_n: Axes, by_cost: Axes) -> tuple[str, bool]:
    in_tokens = all(run["tokens"] for run in result["runs"])
    shown = {name: contrast(values) for name, values in (result["settings"] or {}).items()}
    for index, (run, colour) in enumerate(zip(result["runs"], cycle(COLOURS))):
        traits = [f"{name} {clip(values[index], 40)}" for name, values in islice(shown.items(), 2)]
        if not (traits and run["has_settings"]):
            traits = [clip(Path(run["file"]).name, 40)]
        label = printable(f"{run_label(index)}: " + "\n".join(traits))
        curve = {float(n): accuracy for n, accuracy in run["majority"].items()}
        curve[run["samples"]] = run["vote"]["accuracy"]
        per_sample = (run["tokens"] or 0) / run["samples"] if in_tokens else 1
        for axes, scale in ((by_n, 1), (by_cost, per_sample)):
            xs = [n * scale for n in curve]
            axes.plot(xs, list(curve.values()), "o-", color=colour, label=label)
            if run["greedy"]:
                axes.axhline(run["greedy"]["accuracy"], color=colour, linestyle="--", linewidth=0.8)
    return f"maj@N on {counted(result['problems'], 'shared problem')}, with greedy dashed", in_tokens


def plot(result: Result | Comparison, path: str | Path | None = None) -> Figure:
    """Accuracy against N and against cost, from the result of `analyze` or `compare`."""
    check_plot_path(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    # Publishers refuse Type 3 fonts, and a name with "$" in it is no formula.
    with rc_context({"pdf.fonttype": 42, "text.parse_math": False, "lines.markersize": 4}):
        figure = Figure(figsize=(10, 4), dpi=200, layout="constrained")
        by_n, by_cost = figure.subplots(1, 2, sharey=True)
        if "runs" in result:
            heading, in_tokens = draw_comparison(result, by_n, by_cost)
        else:
            heading, in_tokens = draw_run(result, by_n, by_cost)
        by_n.set(xlabel="Samples in the vote, N", ylabel="Accuracy, %")
        by_n.yaxis.set_major_formatter(PercentFormatter(1, symbol=""))
        by_cost.set(xlabel="Generated tokens per problem" if in_tokens else "Samples per problem")
        for axes in figure.axes:
            axes.set_xlim(left=0)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.25)
            axes.locator_params(axis="x", integer=True, nbins=6, steps=[1, 2, 5, 10])
        handles = [handle for axes in figure.axes for handle in axes.get_legend_handles_labels()[0]]
        lines = {handle.get_label(): handle for handle in handles}  # both panels draw the same ones
        figure.legend(handles=lines.values(), loc="outside right center", frameon=False, fontsize="small")
        figure.suptitle(printable(heading), fontsize="medium")
        if path:
            figure.savefig(path)
    return figure


def check_export(path: Path, plan: Plan | None) -> None:
    check_plot_path(path)
    if plan and plan.early_stop:
        raise UserError("--plot needs full pools: leave out --early-stop")


EXPORT = Export(
    "plot", "also draw a .png, .svg or .pdf", check_export, lambda path, _, result: plot(result, path)
)
