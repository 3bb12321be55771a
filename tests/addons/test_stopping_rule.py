"""When sampling stops."""

import itertools
from collections import Counter
from statistics import NormalDist

import numpy as np
import pytest
from samples import SHIPPED

import self_consistency as sc
from self_consistency_addons import stopping_report, stopping_rule


def plain_stop(ballots, threshold):
    for n in range(1, len(ballots)):
        counts = Counter(ballot for ballot in ballots[:n] if ballot != sc.ABSTAIN)
        a, b, *_ = [*sorted(counts.values(), reverse=True), 0, 0]
        r, pa, pb = len(ballots) - n, (a + 1) / (n + 3), (b + 1) / (n + 3)
        variance = r * (pa + pb - (pa - pb) ** 2) * (n + 3 + r) / (n + 4)
        if a - b > r or NormalDist().cdf((a - b + r * (pa - pb)) / variance**0.5) >= threshold:
            return n
    return len(ballots)


@pytest.mark.parametrize("threshold", [0.6, 0.8, 0.95, 0.99])
def test_stopping_points_match_the_definition(threshold):
    ballots = np.random.default_rng(0).choice(4, size=(300, 16), p=[0.1, 0.6, 0.2, 0.1])
    sure = stopping_rule.sureness(*stopping_rule.top_two(ballots), 16)
    stops = stopping_rule.samples_to_stop(sure, threshold)
    assert stops.tolist() == [plain_stop(row, threshold) for row in ballots.tolist()]


@pytest.mark.parametrize("ties", ["split", "first"])
def test_the_replay_matches_every_order_stepped_through(ties):
    ballots, tokens = [1, 1, 1, 2, 2, 2, 0], {0: 5, 1: 10, 2: 30}
    outcomes = []
    for order in set(itertools.permutations(ballots)):
        drawn = order[: plain_stop(order, 0.8)]
        [credit] = sc.vote(np.array([drawn]), ties)
        outcomes.append([credit, len(drawn), sum(map(tokens.get, drawn)), 1])
    spent = np.array([[tokens[ballot] for ballot in ballots]], float)
    replayed = stopping_report.replay_stopping(
        np.array([ballots]), spent, sc.Analysis(trials=20_000, ties=ties)
    )
    assert replayed[0, :, 0] == pytest.approx(np.mean(outcomes, axis=0), rel=0.02)


def test_what_it_saves_and_keeps_on_the_shipped_run():
    result = sc.analyze(sc.load(SHIPPED))
    stop = result["early_stop"]
    assert stop["token_share"] < 0.64 and 0.99 < stop["same_winner"] < 1
    assert result["majority"]["20"]["accuracy"] - stop["accuracy"] < 0.004
