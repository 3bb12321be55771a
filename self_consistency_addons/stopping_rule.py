"""When a vote is clear enough to stop sampling: arrays in, stopping points out."""

from __future__ import annotations

from functools import cache

import numpy as np

from self_consistency import ABSTAIN, Ints


@cache
def votes_to_stop(threshold: float, pool: int) -> Ints:
    """For each count b of the runner-up, the least count a of a leader that stops sampling.

    P(p > 1/2) under Beta(a + 1, b + 1) is the share of the 2^(a+b+1) runs of coin flips that
    have at most a heads. Pascal's rule updates their number exactly.
    """
    needed = np.full(pool + 1, 2 * pool)
    a, b = 0, 0
    at_most, exactly = 1, 1  # runs with at most a heads, and with exactly a
    while a + b <= pool:
        flips = a + b + 1
        if at_most / 2**flips >= threshold:
            needed[b] = a
            at_most = 2 * at_most - exactly
            exactly = exactly * (flips + 1) // (b + 2)
            b += 1
        else:
            at_most = 2 * at_most + exactly * (b + 1) // (a + 1)
            exactly = exactly * (flips + 1) // (a + 1)
            a += 1
    return needed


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


def samples_to_stop(leader: Ints, runner_up: Ints, threshold: float) -> Ints:
    stops = leader >= votes_to_stop(threshold, leader.shape[1])[runner_up]
    stops[:, -1] = True
    return np.asarray(1 + stops.argmax(axis=1))
