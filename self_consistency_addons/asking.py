"""`ask`: a vote on one new question."""

from __future__ import annotations

import argparse

from self_consistency import (
    Command,
    Layout,
    Parser,
    Plan,
    Record,
    Run,
    Runtime,
    Settings,
    UserError,
    counted,
    fill_prompts,
    from_flags,
    generate_missing,
    print_result,
    printable,
    source_for,
)
from self_consistency_addons.problems import read_problems
from self_consistency_addons.showing import ShownCompletion, Votes, format_completion, format_votes, inspect


class Verdict(Votes):
    path: ShownCompletion  # one that gave the winner


def ask(
    question: str,
    settings: Settings = Settings(),
    plan: Plan = Plan(),
    answer_type: str | None = None,
    runtime: Runtime = Runtime(),
) -> Verdict:
    """Vote on one question, with no cache."""
    if not question.strip():
        raise UserError("the question is empty")
    layout = Layout(answer_type=answer_type)
    problems, answer_type = read_problems([Record("the question", {"question": question})], layout)
    source = source_for(settings, runtime, answer_type)
    run = Run("the question", answer_type, problems, settings=source.settings, has_greedy=False)
    engine = source.open(source.settings, fill_prompts(source.settings, answer_type, problems), run)
    generate_missing(run, plan, engine, run.add)
    votes = inspect(run, 0)
    path = max(votes["completions"], key=lambda c: (c["answer"] in votes["winners"], c["finish"] == "stop"))
    return {**votes, "path": path}


def format_answer(problem: Verdict) -> str:
    leading, samples = problem["winners"], len(problem["completions"])
    support = f"{max(problem['votes'].values(), default=0)} of {counted(samples, 'vote')}"
    if samples > 1 and max(problem["votes"].values(), default=0) == 1:
        return printable(
            f"No agreement: no answer has two of the {samples} votes.\n\n{format_votes(problem)}"
        )
    if problem["tie"]:
        verdict = f"Tie: {', '.join(leading)} ({support} each)"
    elif leading:
        verdict = f"Answer: {leading[0]} ({support})"
    else:
        verdict = f"No answer in {counted(samples, 'sample')}. Check --answer-type and --max-tokens."
    return printable("\n\n".join([verdict, format_votes(problem), format_completion(problem["path"])]))


def execute(args: argparse.Namespace) -> None:
    settings, plan, runtime = from_flags(Settings, args), from_flags(Plan, args), from_flags(Runtime, args)
    print_result(ask(args.question, settings, plan, args.answer_type, runtime), format_answer, args)


def add_flags(parser: Parser) -> None:
    parser.add_argument("question")
    parser.add_options(Settings, Runtime)
    parser.add_options(Plan, Layout, only=["samples", "early_stop", "answer_type"])


COMMAND = Command("ask", "vote on one new question", add_flags, execute)
