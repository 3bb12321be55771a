"""`show`: one problem's votes and completions."""

from __future__ import annotations

import argparse
import math
import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from typing import TypedDict

from self_consistency import (
    MAX_POOL,
    Command,
    Layout,
    Parser,
    Run,
    UserError,
    clip,
    display_width,
    from_flags,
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


def execute(args: argparse.Namespace) -> None:
    print_result(inspect(load(args.file, from_flags(Layout, args)), args.problem), format_problem, args)


def add_flags(parser: Parser) -> None:
    parser.add_options(Layout)
    parser.add_argument("file", type=Path)
    parser.add_argument("problem", type=int, help="its position in the data, from 0")


COMMAND = Command("show", "one problem's votes and completions", add_flags, execute)
