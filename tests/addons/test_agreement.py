"""Accuracy by agreement."""

from samples import EVERY_OUTCOME


def test_problems_are_grouped_by_the_winners_share(cli, pool):
    result = cli("analyze", pool(*EVERY_OUTCOME), "--json").json
    bands = [(band["problems"], band["accuracy"]) for band in result["agreement"]]
    assert bands == [(2, 0), (2, 0.25), (3, 1 / 3), (0, None), (1, 1)]
