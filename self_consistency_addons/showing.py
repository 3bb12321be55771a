"""`show`: one problem's votes and completions."""

from __future__ import annotations

import argparse
import math
import shutil
import textwrap
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import TypedDict

from self_consistency import (
    FIELD_OPTIONS,
    MAX_POOL,
    Layout,
    Parser,
    Run,
    UserError,
    clip,
    close_output,
    display_width,
    from_flags,
    last_run,
    load,
    pad,
    print_result,
    printable,
    winners,
)


class ShownCompletion(TypedDict):
    sample: int | None
    answer: str | None
    text: str
    tokens: int | None
    logprob: float | None
    finish: str | None


class Votes(TypedDict):
    id: int
    question: str
    gold: str | None
    answer: str | None
    winners: list[str]
    tie: bool
    votes: dict[str, int]
    abstained: int
    greedy: ShownCompletion | None
    completions: list[ShownCompletion]


def inspect(run: Run, problem: int) -> Votes:
    """One problem's votes, most popular first, each with its completions."""
    if not 0 <= problem < len(run.problems):
        raise UserError(f"{run.name} has problems 0 to {len(run.problems) - 1}, not {problem}")
    requests = [request for request in run.completions if request.problem == problem]
    requests.sort(key=lambda request: MAX_POOL if request.sample is None else request.sample)
    samples = []
    for request, answer in zip(requests, run.answers(requests), strict=True):
        text, tokens, logprob, finish = run.completions[request]
        samples.append(
            ShownCompletion(
                sample=request.sample, answer=answer, text=text, tokens=tokens, logprob=logprob, finish=finish
            )
        )
    greedy = samples.pop() if (problem, None) in run.completions else None
    answers = [sample["answer"] for sample in samples]
    leading = winners(answers)
    return Votes(
        id=problem,
        question=run.problems[problem].question,
        gold=run.problems[problem].gold,
        answer=leading[0] if len(leading) == 1 else None,
        winners=leading,
        tie=len(leading) > 1,
        votes=dict(Counter(filter(None, answers)).most_common()),
        abstained=answers.count(None),
        greedy=greedy,
        completions=samples,
    )


def format_votes(problem: Votes) -> str:
    counts = problem["votes"] | ({"(no answer)": problem["abstained"]} if problem["abstained"] else {})
    width = max((display_width(clip(answer, 24)) for answer in counts), default=0)
    scale = max([20, *counts.values()])
    lines = []
    for answer, votes in counts.items():
        bar = "█" * math.ceil(40 * votes / scale)
        mark = " (gold)" if answer == problem["gold"] else ""
        lines.append(f"{pad(clip(answer, 24), width)} {bar} {votes}{mark}")
    return "\n".join(lines)


def format_completion(completion: ShownCompletion) -> str:
    name = "greedy" if completion["sample"] is None else f"sample {completion['sample']}"
    mark = ", CUT OFF" if completion["finish"] == "length" else ""
    return f"[{name}{mark}]\n" + textwrap.indent(completion["text"].strip().replace("\r\n", "\n"), "    ")


def format_problem(problem: Votes) -> str:
    blocks = [f"# Problem {problem['id']}", problem["question"]]
    blocks += [f"Gold answer: {problem['gold'] or 'none'}", format_votes(problem)]
    if greedy := problem["greedy"]:
        blocks.append(f"## Greedy, which has no vote: {greedy['answer'] or 'no answer'}")
        blocks.append(format_completion(greedy))
    groups = defaultdict(list)
    for completion in problem["completions"]:
        groups[completion["answer"]].append(format_completion(completion))
    for answer in [*problem["votes"], None]:
        if group := groups[answer]:
            blocks += [f"## {answer or 'No answer'}: {len(group)} of {len(problem['completions'])}", *group]
    return printable("\n\n".join(blocks))


def wrapped(text: str, width: int) -> list[str]:
    """Lines of at most this many columns, blank ones left out."""
    lines = []
    for line in printable(text.expandtabs(4)).split("\n"):
        lines += textwrap.wrap(line, width if display_width(line) == len(line) else width // 2)
    return lines


def format_summary(problem: Votes, width: int, height: int) -> str:
    """What fits a screen: the votes, and how one completion ends for the winner and for the gold answer."""
    question = wrapped(problem["question"], width)
    if len(question) > height // 5:
        question[height // 5 - 1 :] = ["..."]
    greedy = f". Greedy: {clip(problem['greedy']['answer'] or 'no answer', 24)}" if problem["greedy"] else ""
    bars = printable(format_votes(problem)).split("\n")
    if len(bars) > height // 4:
        bars[height // 4 - 1 :] = [f"and {len(bars) - height // 4 + 1} more"]
    lines = [f"# Problem {problem['id']}", *question, ""]
    lines += [printable(f"Gold answer: {clip(problem['gold'] or 'none', 24)}{greedy}"), *bars]
    first = {sample["answer"]: sample for sample in reversed(problem["completions"])}
    wanted = dict.fromkeys([*problem["winners"][:1], problem["gold"]] if problem["winners"] else [None])
    shown = [first[answer] for answer in wanted if answer in first and (answer or not problem["winners"])]
    room = max(2, (height - len(lines) - 3) // max(1, len(shown)) - 2)
    for sample in shown:
        ending = wrapped(sample["text"], width - 4)
        if len(ending) > room:
            ending[: len(ending) - room + 1] = ["..."]
        label = format_completion({**sample, "text": ""}).strip()
        heading = printable(f"## {clip(sample['answer'] or 'No answer', 24)} {label}")
        lines += ["", heading, *(f"    {line}" for line in ending)]
    return "\n".join([*lines, "", "Add --all for every completion, in full."])


def execute(args: argparse.Namespace) -> None:
    problem = inspect(load(args.file or last_run(), from_flags(Layout, args)), args.problem)
    width, height = shutil.get_terminal_size()
    summary = partial(format_summary, width=max(40, width), height=max(24, height))
    try:
        print_result(problem, format_problem if args.all else summary, args)
    except BrokenPipeError:  # `head` or `less` has seen enough
        close_output()


def add_flags(parser: Parser) -> None:
    parser.add_argument("file", type=Path, nargs="?", help="default: the one in results/ that was last run")
    parser.add_argument("problem", type=int, help="its position in the data, from 0")
    parser.add_argument("--all", action="store_true", help="print every completion, in full")
    parser.add_options("how to read a plain pool", f"completions_field {FIELD_OPTIONS}")
