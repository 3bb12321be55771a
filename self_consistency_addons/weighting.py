"""Votes weighted by probability: the rules of Table 1 in Wang et al."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from self_consistency import (
    Analysis,
    Floats,
    Ints,
    Pools,
    Result,
    estimate,
    estimate_cells,
    paragraph,
    table,
    tally,
    vote,
)


def weighted_votes(ballots: Ints, logprobs: Floats, tokens: Floats, ties: str) -> dict[str, Floats]:
    """The credit under each rule of the paper's Table 1, in log space."""
    counts, rows = np.maximum(1, tally(ballots)), np.arange(len(ballots))[:, None]
    credits = {}
    for name, logs in (("normalized", logprobs / np.maximum(1, tokens)), ("unnormalized", logprobs)):
        likeliest = np.full(counts.shape, -np.inf)  # of each answer's paths
        np.maximum.at(likeliest, (rows, ballots), logs)
        relative = np.maximum(1, tally(ballots, np.exp(logs - likeliest[rows, ballots])))
        for rule, total in (("sum", relative), ("average", relative / counts)):
            # Rounding lets sums that are equal, but added in another order, tie.
            credits[f"{rule}_{name}"] = vote(ballots, ties, np.round(likeliest + np.log(total), 9))
    credits["likeliest"] = vote(ballots, ties, likeliest)
    return credits


def add_figures(result: Result, pools: Pools, analysis: Analysis) -> None:
    if not result["majority"] or np.isnan(pools.logprobs + pools.tokens).any():
        return
    majority = vote(pools.ballots, analysis.ties)
    rules = {"majority": majority} | weighted_votes(
        pools.ballots, pools.logprobs, pools.tokens, analysis.ties
    )
    result["weighting"] = {name: estimate(scores, majority, analysis) for name, scores in rules.items()}


def weighting_section(result: Result) -> Iterator[str]:
    if not result["weighting"]:
        return
    rows = [[name.replace("_", ", "), *estimate_cells(entry)] for name, entry in result["weighting"].items()]
    rows[0][3:] = None, None  # the majority against itself
    yield f"## Weighting all {result['pool']} samples by probability, %"
    yield table(["Rule", "Accuracy", "95% interval", "vs maj.", "95% interval"], rows)
    yield paragraph(
        "These are the rules of Wang et al.'s Table 1, where a low score is no fault: an average ignores how "
        "many samples agree, and without normalizing for length one short sample outweighs the rest."
    )
