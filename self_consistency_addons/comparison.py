"""`compare`: runs side by side, paired on the problems that they share."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TypedDict, final

from self_consistency import (
    MANY_CUT_OFF,
    Analysis,
    Command,
    Estimate,
    Floats,
    Json,
    Layout,
    Parser,
    Plan,
    Pools,
    Run,
    Settings,
    UserError,
    best_plan,
    contrast,
    counted,
    differences,
    duration,
    estimate,
    estimate_cells,
    flag,
    from_flags,
    interval,
    literal,
    load,
    majority_at,
    none_if_nan,
    paragraph,
    percent,
    print_result,
    quota,
    span,
    table,
    total_tokens,
    vote,
    vote_sizes,
)
from self_consistency_addons.letters import LETTERS


class Difference(TypedDict):
    a: float
    b: float
    difference: float
    ci: list[float]


class ComparedRun(TypedDict):
    file: str
    has_settings: bool
    truncated_share: float
    pool: int
    early_stopped: bool
    samples: float  # this and the next two are for the whole vote, as means over problems
    tokens: float | None
    seconds: float | None
    greedy: Estimate | None  # both gains are over the first run
    vote: Estimate
    majority: dict[str, float]  # maj@N, up to the run's own pool


@final
class Comparison(TypedDict):
    files: list[str]
    problems: int
    settings: dict[str, list[object]] | None  # whatever differs, with each run's value
    runs: list[ComparedRun]
    greedy: Difference | None  # these three are for exactly two runs
    majority: dict[str, Difference] | None
    final_vote: Difference | None


def finished_questions(run: Run, plan: Plan) -> dict[tuple[str, int], int]:
    """Ids by question and occurrence, so that a repeated question pairs with the same repeat."""
    seen: Counter[str] = Counter()
    keys = []
    for problem in run.problems:
        question = " ".join(problem.question.split())
        seen[question] += 1
        keys.append((question, seen[question]))
    return {keys[problem]: problem for problem in quota(run, plan).finished()}


def shared_pools(runs: Sequence[Run]) -> list[Pools]:
    """Each run's pools for the finished questions that all share, in the same order."""
    plans = [best_plan(run) for run in runs]
    ids = list(map(finished_questions, runs, plans))
    if not (shared := [key for key in ids[0] if all(key in own for own in ids)]):
        raise UserError("the runs share no finished question")
    every = [
        Pools(run, plan, [own[key] for key in shared])
        for run, plan, own in zip(runs, plans, ids, strict=True)
    ]
    for problem, *golds in zip(every[0].ids, *(pools.golds for pools in every), strict=True):
        if None in golds or len(set(golds)) > 1:
            raise UserError(f"the runs need the same gold answers; problem {problem} has {golds}")
    return every


def conditions(pools: Pools) -> Json:
    """What is known to affect a run's figures."""
    run = pools.run
    known = asdict(run.settings) if run.settings else {}
    known["answer_type"] = run.answer_type
    known["samples"] = pools.plan.samples
    known["early_stop"] = pools.plan.early_stop
    if run.devices:
        known["device"] = ", ".join(run.devices)
    return known


def describe_compared(
    pools: Pools, first: Pools, curve: dict[int, Floats], analysis: Analysis
) -> ComparedRun:
    run, tokens = pools.run, pools.tokens.sum() / len(pools.ids)
    total = total_tokens(run.completions.values())
    is_first = pools is first
    baseline = None if is_first else vote(first.ballots, analysis.ties)
    greedy = None
    if pools.greedy is not None:
        greedy = estimate(pools.greedy, None if is_first else first.greedy, analysis)
    return ComparedRun(
        file=run.name,
        has_settings=bool(run.settings),
        truncated_share=(pools.truncated() or 0) / pools.drawn,
        pool=pools.plan.samples,
        early_stopped=bool(pools.plan.early_stop),
        samples=pools.drawn / len(pools.ids),
        tokens=none_if_nan(tokens),
        seconds=none_if_nan(run.seconds * tokens / total) if run.seconds and total else None,
        greedy=greedy,
        vote=estimate(vote(pools.ballots, analysis.ties), baseline, analysis),
        majority={str(n): float(credits.mean()) for n, credits in curve.items()},
    )


def compare(first: Run, others: Run | Sequence[Run], analysis: Analysis = Analysis()) -> Comparison:
    """Each run against the first, paired on the finished problems that they all share."""
    every = shared_pools([first, others] if isinstance(others, Run) else [first, *others])
    sizes = [pools.plan.samples for pools in every]
    ns = sorted({*vote_sizes(analysis, max(sizes)), *([] if analysis.n else sizes)})
    curves = []
    for pools in every:
        own = [] if pools.plan.early_stop else [n for n in ns if n <= pools.plan.samples]
        curves.append(majority_at(pools.ballots, own, analysis))
    differing = differences(*map(conditions, every))
    if "model" not in differing:
        differing |= differences(*(pools.run.identity for pools in every))
    runs = [describe_compared(p, every[0], curve, analysis) for p, curve in zip(every, curves, strict=True)]
    result = Comparison(
        files=[pools.run.name for pools in every],
        problems=len(every[0].ids),
        settings=differing if differing or all(pools.run.settings for pools in every) else None,
        runs=runs,
        greedy=None,
        majority=None,
        final_vote=None,
    )
    if len(every) != 2:
        return result

    def difference(a: Floats, b: Floats) -> Difference:
        ci = interval(b - a, analysis.resamples, worst=-1)
        return {"a": float(a.mean()), "b": float(b.mean()), "difference": float((b - a).mean()), "ci": ci}

    a, b = every
    if a.greedy is not None and b.greedy is not None:
        result["greedy"] = difference(a.greedy, b.greedy)
    if a.plan.early_stop or b.plan.early_stop:
        result["final_vote"] = difference(vote(a.ballots, analysis.ties), vote(b.ballots, analysis.ties))
    else:
        result["majority"] = {str(n): difference(curves[0][n], curves[1][n]) for n in ns if n <= min(sizes)}
    return result


def run_label(index: int) -> str:
    return LETTERS[index % 26] + (str(index // 26) if index >= 26 else "")


def what_differs(result: Comparison) -> Iterator[str]:
    for index, run in enumerate(result["runs"]):
        yield f"- {run_label(index)}: {literal(run['file'])}"
        if run["truncated_share"] >= MANY_CUT_OFF:
            yield f"  ({run['truncated_share']:.0%} of its samples were cut off by the token limit)"
    flags = {spec.name for group in (Settings, Layout, Plan) for spec in fields(group)}
    for name, values in (result["settings"] or {}).items():
        each = [f"{literal(value)} in {run_label(index)}" for index, value in enumerate(contrast(values))]
        yield f"- {flag(name) if name in flags else name}: {', '.join(each)}"
    if not all(run["has_settings"] for run in result["runs"]):
        yield "- A plain pool does not record its model or settings."
    elif not result["settings"]:
        yield "- The settings are the same."


def format_comparison(result: Comparison) -> str:
    votes, greedy, costs = [], [], []
    for index, run in enumerate(result["runs"]):
        label, name = run_label(index), "stopped" if run["early_stopped"] else f"maj@{run['pool']}"
        votes.append([f"{label}, {name}", *estimate_cells(run["vote"])])
        if run["greedy"]:
            greedy.append([f"{label}, greedy", *estimate_cells(run["greedy"])])
        tokens = None if run["tokens"] is None else f"{run['tokens']:,.0f}"
        costs.append([label, f"{run['samples']:.1f}", tokens, duration(run["seconds"])])
    blocks = [
        f"# {len(votes)} runs on {counted(result['problems'], 'shared problem')}",
        "\n".join(what_differs(result)),
        "## Accuracy, %",
        table(["Run", "Accuracy", "95% interval", "vs A", "95% interval"], greedy + votes),
        paragraph("Differences are paired by problem: greedy with A's greedy, and a vote with A's vote."),
        "## Cost of a problem's vote",
        table(["Run", "Samples", "Tokens", "Time"], costs),
        paragraph("These are means; time is a share, by tokens, of what the whole run measured."),
    ]
    if result["majority"]:
        rows = [
            [f"maj@{n}", percent(e["a"]), percent(e["b"]), percent(e["difference"], "+"), span(e["ci"], "+")]
            for n, e in result["majority"].items()
        ]
        blocks += ["## At the same N", table(["Vote", "A, %", "B, %", "B - A", "95% interval"], rows)]
    return "\n\n".join(blocks)


def execute(args: argparse.Namespace) -> None:
    from self_consistency_addons.plots import check_plot_path, plot  # which draws this module's results

    layout, analysis = from_flags(Layout, args), from_flags(Analysis, args)
    if args.plot:
        check_plot_path(args.plot)
    result = compare(load(args.file, layout), [load(path, layout) for path in args.others], analysis)
    print_result(result, format_comparison, args)
    if args.plot:
        plot(result, args.plot)


def add_flags(parser: Parser) -> None:
    parser.add_options(Layout, Analysis)
    parser.add_argument("file", type=Path)
    parser.add_argument("others", type=Path, nargs="+", metavar="file")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")


COMMAND = Command("compare", "runs side by side, each paired with the first", add_flags, execute)
