"""What early stopping keeps and costs: in a run that stopped, or replayed on full pools."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from self_consistency import (
    GOLD,
    Analysis,
    Estimate,
    Floats,
    Ints,
    Pools,
    Result,
    accuracy_blocks,
    estimate,
    estimate_cells,
    leaders,
    none_if_nan,
    paragraph,
    percent,
    shuffles,
    span,
    table,
    vote,
)
from self_consistency_addons.stopping_rule import samples_to_stop, sureness, top_two

THRESHOLDS = (0.8, 0.9, 0.95, 0.99)


class Stopped(Estimate):
    threshold: float
    samples: float
    token_share: float | None
    same_winner: float | None  # how often the stopped vote's winner leads the full pool
    replayed: bool


def replay_stopping(ballots: Ints, tokens: Floats, analysis: Analysis) -> Floats:
    """[thresholds, 4, problems]: with stopping, the mean credit, samples, tokens and winners kept."""
    problems, pool = ballots.shape
    totals, full_leaders = np.zeros((len(THRESHOLDS), 4, problems)), leaders(ballots)
    for owners, order in shuffles(problems, pool, analysis.trials):
        shuffled, spent = ballots.take(order), tokens.take(order).cumsum(axis=1)
        leader, runner_up = top_two(shuffled)
        sure, rows = sureness(leader, runner_up, pool), np.arange(len(owners))
        whole_credit = vote(shuffled, analysis.ties)
        for threshold, sums in zip(THRESHOLDS, totals, strict=True):
            drawn = samples_to_stop(sure, threshold)
            # A vote that stops early has one leader, whose ballot is the first to reach the leading count.
            winner = shuffled[rows, (leader == leader[rows, drawn - 1, None]).argmax(axis=1)]
            credit = np.where(drawn < pool, winner == GOLD, whole_credit)
            is_kept = (drawn == pool) | full_leaders[owners, winner]
            for total, values in zip(sums, (credit, drawn, spent[rows, drawn - 1], is_kept), strict=True):
                total += np.bincount(owners, values, problems)
    return totals / analysis.trials


def describe_replayed_stops(pools: Pools, analysis: Analysis) -> list[Stopped]:
    replays = replay_stopping(pools.ballots, pools.tokens, analysis)
    return [
        {
            **estimate(credits, pools.greedy, analysis),
            "threshold": threshold,
            "samples": float(samples.mean()),
            "token_share": none_if_nan(tokens.sum() / (pools.tokens.sum() or math.nan)),
            "same_winner": float(kept.mean()),
            "replayed": True,
        }
        for threshold, (credits, samples, tokens, kept) in zip(THRESHOLDS, replays, strict=True)
    ]


def add_figures(result: Result, pools: Pools, analysis: Analysis) -> None:
    if result["majority"]:
        result["stopping"] = stopping = describe_replayed_stops(pools, analysis)
        result["early_stop"] = stopping[THRESHOLDS.index(0.95)]
    elif pools.plan.early_stop and pools.has_gold:
        result["early_stop"] = Stopped(
            **estimate(vote(pools.ballots, analysis.ties), pools.greedy, analysis),
            threshold=pools.plan.early_stop,
            samples=pools.drawn / len(pools.ids),
            token_share=None,
            same_winner=None,
            replayed=False,
        )


def stopped_section(result: Result) -> Iterator[str]:
    if result["early_stopped"] and (stop := result["early_stop"]):
        remark = (
            f"Sampling stopped at confidence {stop['threshold']:g}, after {stop['samples']:.1f} samples "
            "on average. Run without --early-stop to fill the pools for maj@N."
        )
        yield from accuracy_blocks(result, [["stopped", *estimate_cells(cast(Stopped, stop)), None]], remark)


def stopping_section(result: Result) -> Iterator[str]:
    if not result["stopping"]:
        return
    rows = []
    for stop in result["stopping"]:
        spent = [f"{stop['samples']:.1f}", percent(stop["token_share"]), percent(stop["same_winner"])]
        rows.append([f"{stop['threshold']:.2f}", percent(stop["accuracy"]), span(stop["ci"]), *spent])
    yield "## Early stopping, replayed"
    yield table(["P", "Accuracy, %", "95% interval", "Samples", "Tokens, %", "Same winner, %"], rows)
    yield paragraph(
        "Each row stops a problem once its leader would, with chance P, also win the full pool.",
        "It gives the mean samples drawn, and how often the winner really is one that leads the full pool.",
    )
