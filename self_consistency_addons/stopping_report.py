"""What early stopping keeps and costs: in a run that stopped, or replayed on full pools."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from self_consistency import (
    Analysis,
    Estimate,
    Floats,
    Ints,
    Pools,
    Result,
    accuracy_blocks,
    estimate,
    estimate_cells,
    none_if_nan,
    paragraph,
    percent,
    shuffles,
    span,
    table,
    vote,
)
from self_consistency_addons.stopping_rule import samples_to_stop, top_two

THRESHOLDS = (0.8, 0.9, 0.95, 0.99)


class Stopped(Estimate):
    threshold: float
    samples: float
    token_share: float | None
    replayed: bool


def replay_stopping(ballots: Ints, tokens: Floats, analysis: Analysis) -> Floats:
    """[thresholds, 3, problems]: the mean credit, samples and tokens, had sampling stopped early."""
    problems, pool = ballots.shape
    totals = np.zeros((len(THRESHOLDS), 3, problems))
    for owners, order in shuffles(problems, pool, analysis.trials):
        shuffled, spent = ballots.take(order), tokens.take(order).cumsum(axis=1)
        leader, runner_up = top_two(shuffled)
        for threshold, (credit, samples, cost) in zip(THRESHOLDS, totals, strict=True):
            drawn = samples_to_stop(leader, runner_up, threshold)
            np.add.at(credit, owners, vote(shuffled * (np.arange(pool) < drawn[:, None]), analysis.ties))
            np.add.at(samples, owners, drawn.astype(float))
            np.add.at(cost, owners, spent[np.arange(len(drawn)), drawn - 1])
    return totals / analysis.trials


def describe_replayed_stops(pools: Pools, analysis: Analysis) -> list[Stopped]:
    replays = replay_stopping(pools.ballots, pools.tokens, analysis)
    return [
        {
            **estimate(credits, pools.greedy, analysis),
            "threshold": threshold,
            "samples": float(samples.mean()),
            "token_share": none_if_nan(tokens.sum() / (pools.tokens.sum() or math.nan)),
            "replayed": True,
        }
        for threshold, (credits, samples, tokens) in zip(THRESHOLDS, replays, strict=True)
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
        spent = [f"{stop['samples']:.1f}", percent(stop["token_share"])]
        rows.append([f"{stop['threshold']:.2f}", percent(stop["accuracy"]), span(stop["ci"]), *spent])
    yield "## Early stopping, replayed"
    yield table(["Confidence", "Accuracy, %", "95% interval", "Mean samples", "Tokens, %"], rows)
    yield paragraph("Each row shows what stopping at that confidence in a problem's leader keeps and costs.")
