"""`compare` as a command, and its tables."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path

from self_consistency import (
    ANALYSIS_OPTIONS,
    FIELD_OPTIONS,
    MANY_CUT_OFF,
    Analysis,
    Layout,
    Parser,
    Plan,
    Run,
    Settings,
    UserError,
    contrast,
    counted,
    duration,
    estimate_cells,
    flag,
    from_flags,
    is_cache,
    literal,
    load,
    paragraph,
    percent,
    print_result,
    span,
    table,
)
from self_consistency_addons.comparison import ComparedRun, Comparison, RunGroup, compare
from self_consistency_addons.files import read_records
from self_consistency_addons.plots import check_plot_path, plot
from self_consistency_addons.pools import run_from_records


def vote_label(run: ComparedRun) -> str:
    return "stopped" if run["early_stopped"] else f"maj@{run['pool']}"


def main_table(runs: Sequence[ComparedRun]) -> Iterator[str]:
    rows = []
    for run in runs:
        alone = run["alone"]
        accuracy, _, gain, bounds = estimate_cells(alone["vote"])
        greedy = percent(alone["greedy"]["accuracy"]) if alone["greedy"] else None
        tokens = None if alone["tokens"] is None else f"{alone['tokens']:,.0f}"
        data = literal(re.sub(r"\.(?:jsonl?|[ct]sv|parquet)$", "", run["data"])) if run["data"] else None
        samples = f"{alone['samples']:.1f}".removesuffix(".0")
        cost = samples, tokens, duration(alone["seconds"])
        rows.append(
            [literal(run["name"]), data, f"{alone['problems']:,}", greedy, accuracy, gain, bounds, *cost]
        )
    header = [
        "Run",
        "Data",
        "Problems",
        "Greedy",
        "Vote",
        "Gain",
        "95% interval",
        "Samples",
        "Tokens",
        "Time",
    ]
    yield table(header, rows)
    yield paragraph(
        "Accuracy is in percent, on all of a run's finished problems.",
        "Gain is its whole vote over its own greedy decoding.",
        "The cost is the mean for one problem's vote; time is a share, by tokens, of the whole run's.",
    )
    lines = []
    for run in runs:
        lines.append(f"- {literal(run['name'])}: {literal(run['file'])}")
        if run["truncated_share"] >= MANY_CUT_OFF:
            lines.append(f"  ({run['truncated_share']:.0%} of its samples were cut off by the token limit)")
    yield "\n".join(lines)


def what_differs(group: RunGroup, runs: Sequence[ComparedRun]) -> Iterator[str]:
    flags = {spec.name for options in (Settings, Layout, Plan) for spec in fields(options)}
    for name, values in (group["settings"] or {}).items():
        each = ", ".join(map(literal, contrast(values)))
        yield f"- {flag(name) if name in flags else name}, run by run: {each}"
    if not all(run["has_settings"] for run in runs):
        yield "- A plain pool does not record its model or settings."
    elif not group["settings"]:
        yield "- The settings are the same."


def paired_tables(group: RunGroup, runs: Sequence[ComparedRun]) -> Iterator[str]:
    names = [literal(run["name"]) for run in runs]
    greedy, votes = [], []
    for name, run in zip(names, runs, strict=True):
        votes.append([name, vote_label(run), *estimate_cells(run["vote"])])
        if run["greedy"]:
            greedy.append([name, "greedy", *estimate_cells(run["greedy"])])
    yield f"## Paired on {counted(group['problems'], 'shared problem')}, %"
    yield "\n".join(what_differs(group, runs))
    yield table(["Run", "Vote", "Accuracy", "95% interval", "vs first", "95% interval"], greedy + votes)
    yield paragraph("Greedy is paired with the first run's greedy, and a vote with the first run's vote.")
    if group["majority"]:
        rows = [
            [f"maj@{n}", percent(e["a"]), percent(e["b"]), percent(e["difference"], "+"), span(e["ci"], "+")]
            for n, e in group["majority"].items()
        ]
        yield table(["At the same N", *names, "Difference", "95% interval"], rows)


def format_comparison(result: Comparison) -> str:
    blocks = [f"# {counted(len(result['runs']), 'run')}", *main_table(result["runs"])]
    for group in result["groups"]:
        if len(group["members"]) > 1:
            blocks += paired_tables(group, [result["runs"][index] for index in group["members"]])
    return "\n\n".join(blocks)


def load_with_what_it_needs(path: Path, layout: Layout) -> tuple[Run, Layout]:
    """A cache needs no flag, and a pool none for a field that it lacks. Returns the flags that it took."""
    if path.is_file() and is_cache(path.read_bytes()):
        return load(path), Layout()
    try:
        records = read_records(path, layout)
    except UserError:  # a spreadsheet's header is found by its question's column
        records = read_records(path, replace(layout, question_field=None))
    unused = {
        name: getattr(Layout, name)
        for name in ("question_field", "answer_field", "choices_field", "completions_field")
        if (paths := getattr(layout, name))
        and all(record.get(paths.split(",")[0]) is None for record in records)
    }
    own = replace(layout, **unused)
    if not records[0].get((own.choices_field or "choices").split(",")[0]):
        own = replace(own, answer_index=None)
    return run_from_records(path, records, own), own


def execute(args: argparse.Namespace) -> None:
    layout, analysis = from_flags(Layout, args), from_flags(Analysis, args)
    if args.plot:
        check_plot_path(args.plot)
    (first, *others), taken = zip(
        *(load_with_what_it_needs(path, layout) for path in [args.file, *args.others]), strict=True
    )
    for name, value in asdict(layout).items():
        if value != getattr(Layout, name) and all(getattr(own, name) != value for own in taken):
            raise UserError(f"{flag(name)} {value} applies to none of these files")
    result = compare(first, others, analysis)
    print_result(result, format_comparison, args)
    if args.plot:
        plot(result, args.plot)


def add_flags(parser: Parser) -> None:
    parser.add_argument("file", type=Path, help="a cache or a plain pool")
    parser.add_argument("others", type=Path, nargs="+", metavar="file", help="more of them")
    report = parser.add_options("the report", ANALYSIS_OPTIONS)
    report.add_argument("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")
    parser.add_options("how to read the plain pools that need it", f"completions_field {FIELD_OPTIONS}")
