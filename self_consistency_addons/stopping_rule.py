"""When a vote is clear enough to stop sampling: arrays in, stopping points out."""

from __future__ import annotations

import math
from statistics import NormalDist

import numpy as np

from self_consistency import ABSTAIN, Floats, Ints


def top_two(ballots: Ints) -> tuple[Ints, Ints]:
    """The leader's count and the runner-up's, after each of [rows, n] ballots."""
    order = np.argsort(ballots, axis=1, kind="stable")
    places = np.arange(ballots.shape[1])
    opens_group = np.diff(np.take_along_axis(ballots, order, axis=1), prepend=-1) > 0
    counts = np.zeros_like(order)  # of each ballot's own answer, so far
    np.put_along_axis(counts, order, 1 + places - np.maximum.accumulate(places * opens_group, axis=1), axis=1)
    counts *= ballots != ABSTAIN
    leader = np.maximum.accumulate(counts, axis=1)
    leads = np.diff(leader, prepend=0) > 0
    return leader, np.maximum.accumulate(counts * ~leads, axis=1)


def sureness(leader: Ints, runner_up: Ints, pool: int) -> Floats:
    """After each of [rows, n] ballots, the lead expected of the full pool, in standard deviations.

    The shares of the leader, the runner-up and all the rest have a flat Dirichlet prior.
    """
    drawn = np.arange(1, leader.shape[1] + 1)
    left, lead = pool - drawn, leader - runner_up
    ahead, either = lead / (drawn + 3), (leader + runner_up + 2) / (drawn + 3)
    variance = np.maximum(1, left) * (either - ahead**2) * (pool + 3) / (drawn + 4)
    return np.where((lead > left) | (left == 0), np.inf, (lead + left * ahead) / np.sqrt(variance))


def samples_to_stop(sure: Floats, threshold: float) -> Ints:
    """For each row of a whole pool's `sureness`, when the leader would win it with this chance."""
    return np.asarray(1 + (sure >= NormalDist().inv_cdf(threshold)).argmax(axis=1))


def beta_stop(leader: Ints, runner_up: Ints, threshold: float) -> int | None:
    """Where a cache that names no rule stopped: once P(p > 1/2) under Beta(a + 1, b + 1) was enough."""
    for drawn, (a, b) in enumerate(zip(leader.tolist(), runner_up.tolist(), strict=True), 1):
        if 1 - sum(math.comb(a + b + 1, k) for k in range(b + 1)) / 2 ** (a + b + 1) >= threshold:
            return drawn
    return None
