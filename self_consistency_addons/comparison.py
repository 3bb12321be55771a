"""`compare`: the figures of several runs, each alone and paired on the problems that they share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TypedDict, final

from self_consistency import (
    Analysis,
    Estimate,
    Floats,
    Json,
    Pools,
    Run,
    UserError,
    best_plan,
    differences,
    estimate,
    interval,
    load,
    majority_at,
    none_if_nan,
    quota,
    total_tokens,
    vote,
    vote_sizes,
)
from self_consistency_addons.naming import short_names


class Difference(TypedDict):
    a: float
    b: float
    difference: float
    ci: list[float]


class Figures(TypedDict):
    """A run on some of its problems."""

    problems: int
    samples: float  # this and the next two are for the whole vote, as means over problems
    tokens: float | None
    seconds: float | None
    greedy: Estimate | None
    vote: Estimate
    majority: dict[str, float]  # maj@N, up to the run's own pool
    majority_ci: dict[str, list[float]]


class ComparedRun(Figures):
    """Its figures are on the problems that its group shares, and its gains are over that group's first."""

    file: str
    name: str
    data: str | None
    has_settings: bool
    truncated_share: float
    pool: int
    early_stopped: bool
    alone: Figures  # on all of its finished problems, with the vote's gain over its own greedy decoding


class Pairing(TypedDict):
    problems: int
    settings: dict[str, list[object]] | None  # whatever differs, with each run's value
    greedy: Difference | None  # these three are for exactly two runs
    majority: dict[str, Difference] | None
    final_vote: Difference | None


class RunGroup(Pairing):
    """Runs that share questions."""

    members: list[int]  # their places in `runs`


@final
class Comparison(Pairing):
    """Its own pairing is that of all the runs, which is empty unless they all share questions."""

    files: list[str]
    runs: list[ComparedRun]
    groups: list[RunGroup]


Question = tuple[str, int]  # and which occurrence, so that a repeated question pairs with the same repeat


def finished_questions(pools: Pools) -> dict[Question, int]:
    seen: Counter[str] = Counter()
    keys = []
    for problem in pools.run.problems:
        question = " ".join(problem.question.split())
        seen[question] += 1
        keys.append((question, seen[question]))
    return {keys[problem]: problem for problem in pools.ids}


def whole_pools(run: Run) -> Pools:
    plan = best_plan(run)
    if not (ids := quota(run, plan).finished()):
        raise UserError(f"{run.name} has no finished problem yet")
    if not (pools := Pools(run, plan, ids)).has_gold:
        raise UserError(f"{run.name} has no gold answers, so it has no accuracy to compare")
    return pools


def grouped(every: Sequence[Pools]) -> list[dict[int, Pools]]:
    """Each run joins the first group with which it shares questions, and its pools narrow to those."""
    ids = list(map(finished_questions, every))
    groups: list[tuple[list[int], list[Question]]] = []
    for index, own in enumerate(ids):
        for members, shared in groups:
            if both := [question for question in shared if question in own]:
                members.append(index)
                shared[:] = both
                break
        else:
            groups.append(([index], list(own)))

    def narrowed(index: int, shared: list[Question]) -> Pools:
        pools, wanted = every[index], [ids[index][question] for question in shared]
        return pools if wanted == pools.ids else Pools(pools.run, pools.plan, wanted)

    return [{index: narrowed(index, shared) for index in members} for members, shared in groups]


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


def describe(
    pools: Pools, curve: Mapping[int, Floats], baseline: Floats | None, analysis: Analysis
) -> Figures:
    run, tokens = pools.run, pools.tokens.sum() / len(pools.ids)
    total = total_tokens(run.completions.values())
    return Figures(
        problems=len(pools.ids),
        samples=pools.drawn / len(pools.ids),
        tokens=none_if_nan(tokens),
        seconds=none_if_nan(run.seconds * tokens / total) if run.seconds and total else None,
        greedy=None if pools.greedy is None else estimate(pools.greedy, None, analysis),
        vote=estimate(vote(pools.ballots, analysis.ties), baseline, analysis),
        majority={str(n): float(credits.mean()) for n, credits in curve.items()},
        majority_ci={str(n): interval(credits, analysis.resamples) for n, credits in curve.items()},
    )


def differing(every: Sequence[Pools]) -> dict[str, list[object]] | None:
    found = differences(*map(conditions, every))
    if "model" not in found:
        found |= differences(*(pools.run.identity for pools in every))
    return found if found or all(pools.run.settings for pools in every) else None


def pair(every: Sequence[Pools], curves: Sequence[Mapping[int, Floats]], analysis: Analysis) -> Pairing:
    def difference(a: Floats, b: Floats) -> Difference:
        ci = interval(b - a, analysis.resamples, worst=-1)
        return {"a": float(a.mean()), "b": float(b.mean()), "difference": float((b - a).mean()), "ci": ci}

    for problem, *golds in zip(every[0].ids, *(pools.golds for pools in every), strict=True):
        if len(set(golds)) > 1:
            raise UserError(
                f"runs that share a question need the same gold answer; problem {problem} has {golds}"
            )
    paired = Pairing(
        problems=len(every[0].ids), settings=differing(every), greedy=None, majority=None, final_vote=None
    )
    if len(every) == 2:
        a, b = every
        if a.greedy is not None and b.greedy is not None:
            paired["greedy"] = difference(a.greedy, b.greedy)
        if a.plan.early_stop or b.plan.early_stop:
            paired["final_vote"] = difference(vote(a.ballots, analysis.ties), vote(b.ballots, analysis.ties))
        else:
            paired["majority"] = {
                str(n): difference(curves[0][n], curves[1][n]) for n in curves[0] if n in curves[1]
            }
    return paired


RunOrPath = Run | str | Path


def compare(
    first: RunOrPath, others: RunOrPath | Sequence[RunOrPath], analysis: Analysis = Analysis()
) -> Comparison:
    """Each run on its own problems, and paired with the first of the runs that share its questions."""
    sources = [first, others] if isinstance(others, RunOrPath) else [first, *others]
    runs = [source if isinstance(source, Run) else load(source) for source in sources]
    whole = list(map(whole_pools, runs))
    names = short_names(runs, list(map(conditions, whole)))
    sizes = [pools.plan.samples for pools in whole]
    ns = sorted({*vote_sizes(analysis, max(sizes)), *([] if analysis.n else sizes)})

    @cache
    def curve(pools: Pools) -> dict[int, Floats]:
        own = [] if pools.plan.early_stop else [n for n in ns if n <= pools.plan.samples]
        return majority_at(pools.ballots, own, analysis)

    compared, pairings, groups = {}, [], []
    for group in grouped(whole):
        leader, *_ = members = list(group.values())
        pairings.append(pair(members, list(map(curve, members)), analysis))
        groups.append(RunGroup(**pairings[-1], members=list(group)))
        for index, pools in group.items():
            baseline = None if pools is leader else vote(leader.ballots, analysis.ties)
            figures = describe(pools, curve(pools), baseline, analysis)
            if pools.greedy is not None and pools is not leader:
                figures["greedy"] = estimate(pools.greedy, leader.greedy, analysis)
            compared[index] = ComparedRun(
                file=pools.run.name,
                name=names[index],
                data=pools.run.data,
                has_settings=bool(pools.run.settings),
                truncated_share=(pools.truncated() or 0) / pools.drawn,
                pool=pools.plan.samples,
                early_stopped=bool(pools.plan.early_stop),
                **figures,
                alone=describe(whole[index], curve(whole[index]), whole[index].greedy, analysis),
            )
    unpaired = Pairing(problems=0, settings=differing(whole), greedy=None, majority=None, final_vote=None)
    return Comparison(
        files=[run.name for run in runs],
        **(pairings[0] if len(groups) == 1 else unpaired),
        runs=[compared[index] for index in range(len(runs))],
        groups=groups,
    )
