"""`ask`: a vote on one new question."""

from __future__ import annotations

import argparse
from collections import deque
from dataclasses import replace

from self_consistency import (
    MODEL_OPTIONS,
    SAMPLING_OPTIONS,
    SERVER_OPTIONS,
    Completion,
    Engine,
    Layout,
    Parser,
    Plan,
    Quota,
    Record,
    Request,
    Run,
    Runtime,
    Settings,
    UserError,
    counted,
    fill_prompts,
    from_flags,
    kept_awake,
    print_result,
    printable,
    progress_bar,
    source_for,
)
from self_consistency_addons.early_stopping import deciding_samples
from self_consistency_addons.problems import read_problems
from self_consistency_addons.showing import ShownCompletion, Votes, format_completion, format_votes, inspect


class Verdict(Votes):
    path: ShownCompletion  # one that gave the winner


def draw_together(run: Run, plan: Plan, engine: Engine) -> None:
    """Start every sample at once. With early stopping, give up on the rest once some settle the vote."""
    unchecked, requests = replace(run, completions={}), Quota(run, plan).missing(0)

    def is_enough(request: Request, completion: Completion) -> bool:
        unchecked.add(request, completion)
        return bool(plan.early_stop and deciding_samples(unchecked, plan))

    with progress_bar(set(requests), unchecked, engine.settings.max_tokens) as tick, kept_awake():
        for request, completion in engine.generate(deque(requests), tick, is_enough):
            run.add(request, completion)
    if plan.early_stop and (deciding := deciding_samples(run, plan)):
        run.completions = {request: run.completions[request] for request in deciding}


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
    draw_together(run, plan, engine)
    votes = inspect(run, 0)
    path = max(votes["completions"], key=lambda c: (c["answer"] in votes["winners"], c["finish"] == "stop"))
    return {**votes, "path": path}


def format_answer(problem: Verdict) -> str:
    leading, samples = problem["winners"], len(problem["completions"])
    most = max(problem["votes"].values(), default=0)
    support = f"{most} of {counted(samples, 'vote')}"
    if samples > 1 and most == 1:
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
    parser.add_options("the vote", "samples early_stop answer_type batch_size")
    parser.add_options("the model and its prompt", MODEL_OPTIONS)
    parser.add_options("sampling", SAMPLING_OPTIONS)
    parser.add_options("a server, in place of MLX", SERVER_OPTIONS)
