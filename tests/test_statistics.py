import itertools
import math
from collections import Counter

import numpy as np
import pytest

import self_consistency as sc


def plain_vote(ballots, ties):
    counts = Counter(ballot for ballot in ballots if ballot != sc.ABSTAIN)
    leaders = [ballot for ballot in counts if counts[ballot] == max(counts.values())]
    leaders = leaders[:1] if ties == "first" else leaders
    return 1 / len(leaders) if sc.GOLD in leaders else 0


def plain_stop(ballots, threshold):
    for drawn in range(1, len(ballots) + 1):
        counts = Counter(ballot for ballot in ballots[:drawn] if ballot != sc.ABSTAIN)
        a, b, *_ = [*sorted(counts.values(), reverse=True), 0, 0]
        if sum(math.comb(a + b + 1, k) for k in range(a + 1)) / 2 ** (a + b + 1) >= threshold:
            break
    return drawn


@pytest.mark.parametrize("ties", ["split", "first"])
def test_every_vote_of_five(ties):
    ballots = np.array(list(itertools.product(range(4), repeat=5)))
    assert sc.vote(ballots, ties).tolist() == [plain_vote(row, ties) for row in ballots.tolist()]


@pytest.mark.parametrize("ties", ["split", "first"])
def test_maj_and_pass_at_n_match_exhaustive_enumeration(ties):
    ballots = np.array([[1, 1, 2, 2, 3, 0], [2, 2, 2, 1, 1, 0], [0] * 6, [1, 2, 3, 4, 5, 6]])
    analysis = sc.Analysis(trials=20_000, ties=ties)
    means = sc.replay(ballots, np.ones(ballots.shape), range(1, 6), (), analysis)
    for n in range(1, 6):
        draws = [list(itertools.permutations(row, n)) for row in ballots.tolist()]
        exact = [np.mean([plain_vote(draw, ties) for draw in row]) for row in draws]
        assert means["majority", n] == pytest.approx(exact, abs=0.012)
        assert sc.pass_at(ballots, n) == pytest.approx([np.mean([1 in d for d in r]) for r in draws])


def test_order_never_changes_a_split_vote_of_the_whole_pool():
    random = np.random.default_rng(0)
    ballots = random.integers(5, size=(500, 8))
    assert (sc.vote(ballots, "split") == sc.vote(random.permuted(ballots, axis=1), "split")).all()


def test_the_bootstrap_covers_the_truth_95_times_in_100():
    random = np.random.default_rng(0)
    intervals = [sc.interval((random.random(150) < 0.7) * 1.0, 500) for _ in range(600)]
    assert 0.92 <= np.mean([low <= 0.7 <= high for low, high in intervals]) <= 0.975


def test_gains_are_paired():
    baseline = np.array([0.0, 0.5] * 20)
    assert sc.estimate(baseline + 0.25, baseline, 200)["gain_ci"] == [0.25, 0.25]


def test_the_earliest_stops_of_the_beta_rule():
    assert sc.votes_to_stop(0.95, 20)[:5].tolist() == [4, 6, 8, 9, 11]


@pytest.mark.parametrize("threshold", [0.6, 0.8, 0.95, 0.99])
def test_stopping_points_match_the_definition(threshold):
    ballots = np.random.default_rng(0).choice(4, size=(300, 16), p=[0.1, 0.6, 0.2, 0.1])
    stops = sc.samples_to_stop(*sc.top_two(ballots), threshold)
    assert stops.tolist() == [plain_stop(row, threshold) for row in ballots.tolist()]


def test_replayed_stopping_counts_samples_and_tokens():
    """With the dissent among the first four (4 in 8), it stops at 6-1; otherwise at 4-0."""
    ballots, tokens = np.array([[1] * 7 + [2]]), np.array([[10.0] * 7 + [30.0]])
    means = sc.replay(ballots, tokens, (), [0.95], sc.Analysis(trials=20_000))
    assert means["stopped", 0.95] == 1
    assert means["samples", 0.95] == pytest.approx((4 + 7) / 2, abs=0.05)
    assert means["tokens", 0.95] == pytest.approx((40 + 90) / 2, abs=0.7)


def test_weighted_rules_far_below_the_range_of_exp():
    """Row 0: two gold paths outweigh a likelier one (2 > e^0.5), but lose on average.

    Row 1: the gold path is long, so it is the likelier only per token. The abstention is the
    likeliest path of all, and must not win.
    """
    ballots = np.array([[1, 1, 2], [1, 2, 0]])
    logprobs = np.array([[-2000, -2000, -1999.5], [-3000, -1000, -1]])
    tokens = np.array([[100.0, 100, 100], [3000, 100, 10]])
    credits = sc.weighted_votes(ballots, logprobs, tokens, "split")
    assert {rule: credit.tolist() for rule, credit in credits.items()} == {
        "sum_unnormalized": [1, 0],
        "average_unnormalized": [0, 0],
        "sum_normalized": [1, 1],
        "average_normalized": [0, 1],
        "likeliest": [0, 0],
    }


@pytest.mark.parametrize("threshold", [0.51, 0.8, 0.95, 0.999999])
def test_the_counts_that_stop_a_large_pool_match_the_definition(threshold):
    def confident(a, b):
        return sum(math.comb(a + b + 1, k) for k in range(a + 1)) / 2 ** (a + b + 1) >= threshold

    needed = sc.votes_to_stop(threshold, 10_000).tolist()
    for b in (0, 1, 7, 100, 400):
        assert confident(needed[b], b) and not confident(needed[b] - 1, b)


def test_expected_waits_match_every_draw_stepped_through():
    lengths = np.array([[3.0, 9, 4, 4, 20], [7, 1, 2, 30, 5]])
    timings = sc.Timings("device", 0.5, [1, 2, 4], [1.0, 1.5, 1.7])
    step = {1: 1, 2: 1.5, 3: 1.6, 4: 1.7, 5: 1.7 * 5 / 4}

    def wait(draw):
        return 0.5 + sum(step[sum(length > done for length in draw)] for done in range(int(max(draw))))

    for n, expected in sc.expected_waits(lengths, timings).items():
        assert expected == pytest.approx(
            np.mean([wait(d) for row in lengths for d in itertools.combinations(row, n)])
        )
