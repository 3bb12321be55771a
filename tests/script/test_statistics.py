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


@pytest.mark.parametrize("ties", ["split", "first"])
def test_every_vote_of_five(ties):
    ballots = np.array(list(itertools.product(range(4), repeat=5)))
    assert sc.vote(ballots, ties).tolist() == [plain_vote(row, ties) for row in ballots.tolist()]


@pytest.mark.parametrize("ties", ["split", "first"])
def test_maj_and_pass_at_n_match_exhaustive_enumeration(ties):
    ballots = np.array([[1, 1, 2, 2, 3, 0], [2, 2, 2, 1, 1, 0], [0] * 6, [1, 2, 3, 4, 5, 6]])
    analysis = sc.Analysis(trials=20_000, ties=ties)
    means = sc.majority_at(ballots, range(1, 6), analysis)
    for n in range(1, 6):
        draws = [list(itertools.permutations(row, n)) for row in ballots.tolist()]
        exact = [np.mean([plain_vote(draw, ties) for draw in row]) for row in draws]
        assert means[n] == pytest.approx(exact, abs=0.012)
        assert sc.pass_at(ballots, n) == pytest.approx([np.mean([1 in d for d in r]) for r in draws])


def test_order_never_changes_a_split_vote_of_the_whole_pool():
    random = np.random.default_rng(0)
    ballots = random.integers(5, size=(500, 8))
    assert (sc.vote(ballots, "split") == sc.vote(random.permuted(ballots, axis=1), "split")).all()


def binomial(n, k, p):
    return math.comb(n, k) * p**k * (1 - p) ** (n - k)


@pytest.mark.parametrize("problems", [10, 30, 150])
def test_an_accuracy_is_covered_at_any_true_value(problems):
    """Exactly, over every outcome."""
    bounds = [sc.interval(1.0 * (np.arange(problems) < right), 2000) for right in range(problems + 1)]
    for truth in np.linspace(0, 1, 501).tolist():
        covered = [right for right, (low, high) in enumerate(bounds) if low <= truth <= high]
        assert sum(binomial(problems, right, truth) for right in covered) >= 0.93


@pytest.mark.parametrize("problems", [10, 30, 150])
@pytest.mark.parametrize(
    "values, chances",
    [
        ([1, 0, -1], [0.02, 0.98, 0]),
        ([1, 0, -1], [0.24, 0.74, 0.02]),
        ([1, 0, -1], [0.5, 0, 0.5]),
        ([1, 0, -1], [0.95, 0.03, 0.02]),
        ([0.05, -1], [0.97, 0.03]),
        ([1, 0.9, 0.5, 0], [0.9, 0.06, 0.02, 0.02]),
    ],
)
def test_gains_and_shared_credit_are_covered(problems, values, chances):
    draws = np.random.default_rng(0).choice(np.array(values, float), (400, problems), p=chances)
    bounds = np.array([sc.interval(draw, 1000, worst=-1 if min(values) < 0 else 0) for draw in draws])
    truth = np.dot(values, chances)
    assert np.mean((bounds[:, 0] <= truth) & (truth <= bounds[:, 1])) >= 0.92


def test_intervals_agree_with_exact_ones(cli, cache):
    perfect = cli("analyze", cache(*["1:1"] * 30), "--json").json
    assert perfect["greedy"]["ci"] == pytest.approx([0.025 ** (1 / 30), 1], abs=0.01)
    four_rescued = cli("analyze", cache(*["2:1"] * 4, *["1:1"] * 77, *["2:2"] * 69), "--json").json
    assert four_rescued["majority"]["1"]["ci"] == pytest.approx([0.457, 0.622], abs=0.006)
    low, high = four_rescued["majority"]["1"]["gain_ci"]
    assert -0.02 < low < 0 < high < 0.07  # paired, so far narrower than either accuracy's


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
