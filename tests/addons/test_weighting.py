"""Votes weighted by probability."""

import numpy as np

from self_consistency_addons import weighting


def test_weighted_rules_far_below_the_range_of_exp():
    """Row 0: two gold paths outweigh a likelier one (2 > e^0.5), but lose on average.

    Row 1: the gold path is long, so it is the likelier only per token. The abstention is the
    likeliest path of all, and must not win.
    """
    ballots = np.array([[1, 1, 2], [1, 2, 0]])
    logprobs = np.array([[-2000, -2000, -1999.5], [-3000, -1000, -1]])
    tokens = np.array([[100.0, 100, 100], [3000, 100, 10]])
    credits = weighting.weighted_votes(ballots, logprobs, tokens, "split")
    assert {rule: credit.tolist() for rule, credit in credits.items()} == {
        "sum_unnormalized": [1, 0],
        "average_unnormalized": [0, 0],
        "sum_normalized": [1, 1],
        "average_normalized": [0, 1],
        "likeliest": [0, 0],
    }
