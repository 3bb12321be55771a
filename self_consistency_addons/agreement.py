"""Accuracy by how many samples agree, which shows whether agreement is a confidence score."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from self_consistency import Analysis, Pools, Result, paragraph, percent, table, vote

BANDS = ("under 25%", "25% to 49%", "50% to 74%", "75% to 99%", "100%")


class Agreement(TypedDict):
    share: str
    problems: int
    accuracy: float | None


def add_figures(result: Result, pools: Pools, analysis: Analysis) -> None:
    if not result["majority"]:
        return
    credits = vote(pools.ballots, analysis.ties)
    quarters = np.floor([4 * problem["agreement"] for problem in result["per_problem"]])
    bands = []
    for quarter, share in enumerate(BANDS):
        scores = credits[quarters == quarter]
        accuracy = float(scores.mean()) if len(scores) else None
        bands.append(Agreement(share=share, problems=len(scores), accuracy=accuracy))
    result["agreement"] = bands


def agreement_section(result: Result) -> Iterator[str]:
    if not result["agreement"]:
        return
    rows = [[band["share"], band["problems"], percent(band["accuracy"])] for band in result["agreement"]]
    yield "## Accuracy by agreement"
    yield table(["Winner's share", "Problems", "Accuracy, %"], rows)
    yield paragraph("If accuracy climbs with the winner's share, that share can serve as a confidence score.")
