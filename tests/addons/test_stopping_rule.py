"""When sampling stops."""

import math
from collections import Counter

import numpy as np
import pytest

import self_consistency as sc
from self_consistency_addons import stopping_report, stopping_rule


def plain_stop(ballots, threshold):
    for drawn in range(1, len(ballots) + 1):
        counts = Counter(ballot for ballot in ballots[:drawn] if ballot != sc.ABSTAIN)
        a, b, *_ = [*sorted(counts.values(), reverse=True), 0, 0]
        if sum(math.comb(a + b + 1, k) for k in range(a + 1)) / 2 ** (a + b + 1) >= threshold:
            break
    return drawn


def test_the_earliest_stops_of_the_beta_rule():
    assert stopping_rule.votes_to_stop(0.95, 20)[:5].tolist() == [4, 6, 8, 9, 11]


@pytest.mark.parametrize("threshold", [0.6, 0.8, 0.95, 0.99])
def test_stopping_points_match_the_definition(threshold):
    ballots = np.random.default_rng(0).choice(4, size=(300, 16), p=[0.1, 0.6, 0.2, 0.1])
    stops = stopping_rule.samples_to_stop(*stopping_rule.top_two(ballots), threshold)
    assert stops.tolist() == [plain_stop(row, threshold) for row in ballots.tolist()]


def test_replayed_stopping_counts_samples_and_tokens():
    """With the dissent among the first four (4 in 8), it stops at 6-1; otherwise at 4-0."""
    ballots, tokens = np.array([[1] * 7 + [2]]), np.array([[10.0] * 7 + [30.0]])
    replayed = stopping_report.replay_stopping(ballots, tokens, sc.Analysis(trials=20_000))
    [credit], [samples], [spent] = replayed[stopping_report.THRESHOLDS.index(0.95)]
    assert credit == 1
    assert samples == pytest.approx((4 + 7) / 2, abs=0.05)
    assert spent == pytest.approx((40 + 90) / 2, abs=0.7)


@pytest.mark.parametrize("threshold", [0.51, 0.8, 0.95, 0.999999])
def test_the_counts_that_stop_a_large_pool_match_the_definition(threshold):
    def confident(a, b):
        return sum(math.comb(a + b + 1, k) for k in range(a + 1)) / 2 ** (a + b + 1) >= threshold

    needed = stopping_rule.votes_to_stop(threshold, 10_000).tolist()
    for b in (0, 1, 7, 100, 400):
        assert confident(needed[b], b) and not confident(needed[b] - 1, b)
