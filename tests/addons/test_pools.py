"""Completions that other tools made."""

from pathlib import Path

import pytest
from samples import DATA, path


def test_no_vote_is_larger_than_its_pool(cli, pool):
    uneven = pool("1:111", "1:11111", "1:")
    result = cli("analyze", uneven, "--json").json
    assert (list(result["majority"]), result["problems"], result["unfinished"]) == (["1", "3"], 2, 1)
    assert "--n must be from 1 to the size of the pool, 3" in cli("analyze", uneven, "--n", "5").error


def test_cost_and_weighting_of_a_plain_pool(cli, jsonl):
    samples = [
        path("#### 1", 10, -1),
        path("#### 2", 20, -9),
        path("#### 2", 60, -9),
        path("so 1", 30, -1, "length"),
    ]
    result = cli("analyze", jsonl([{"question": "q", "answer": 1, "completions": samples}]), "--json").json
    assert result["cost"]["3"].items() >= {"completions": 3, "tokens": 90, "estimated_seconds": None}.items()
    assert result["cost"]["total"] == {"completions": 4, "tokens": 120, "seconds": None}
    assert (result["truncated"], result["greedy"], result["outcomes"]) == (1, None, None)
    assert result["weighting"]["majority"]["accuracy"] == 0
    assert result["weighting"]["sum_unnormalized"]["accuracy"] == 1


def test_without_gold_answers_it_reports_winners(cli, jsonl):
    rows = [{"question": "1 + 1?", "completions": texts} for texts in (["2", "2", "3", "2"], ["4", "5"] * 2)]
    result = cli("analyze", jsonl(rows), "--json").json
    assert [(p["winners"], p["agreement"]) for p in result["per_problem"]] == [
        (["2"], 0.75),
        (["4", "5"], 0.5),
    ]
    assert result["majority"] is None and "tie: 4, 5" in cli("analyze", jsonl(rows)).out


def test_the_report_says_what_it_knows_of_cut_off_samples(cli, pool, jsonl):
    unknown = cli("analyze", pool("1:12"))
    assert "does not say" in " ".join(unknown.out.split()) and "0 were cut off" not in unknown.out
    rows = [{"question": "q", "answer": 1, "completions": [path("1", 1), path("So", 9, finish="length")]}]
    _, opening, *_ = cli("analyze", jsonl(rows)).out.split("\n\n")
    assert opening.startswith("These figures measure the token limit")


def test_a_log_of_lm_evaluation_harness(cli):
    """It was written by lm-eval itself, with two filters, so each problem is there twice."""
    log = DATA / "lm-eval-samples.jsonl"
    fields = ["--question-field", "doc.question", "--answer-field", "target", "--completions-field", "resps"]
    result = cli("analyze", log, *fields, "--json").json
    assert (result["problems"], result["pool"]) == (2, 3)
    assert [problem["gold"] for problem in result["per_problem"]] == ["18", "3"]


@pytest.mark.parametrize(
    "completions",
    [
        {"completions": [{"text": "so 1", "finish_reason": "length"}, {"text": "1", "finish_reason": "eos"}]},
        {"completions": ["so 1", "1"], "finish_reason": ["max_tokens", "stop"]},
    ],
)
def test_a_pools_finish_reason_counts(cli, jsonl, completions):
    result = cli("analyze", jsonl([{"question": "q", "answer": 1} | completions]), "--json").json
    assert (result["truncated"], result["per_problem"][0]["answers"]) == (1, [None, "1"])


def test_one_short_pool_does_not_shorten_the_others(cli, pool):
    result = cli("analyze", pool("1:11111", "1:1111", "1:11111"), "--json").json
    assert (result["pool"], result["problems"], result["unfinished"]) == (5, 2, 1)
    assert "for lack of samples: 1." in result["notes"][0]


def answers(cli, file):
    return [problem["answers"] for problem in cli("analyze", file, "--json").json["per_problem"]]


def test_a_list_in_a_cell_is_a_list(cli):
    sheet = Path("pool.csv")
    sheet.write_text(
        """question,answer,completions\na,5,"[""#### 5"", null]"\nb,6,"['#### 6', '#### 7']"\n"""
    )
    assert answers(cli, sheet) == [["5", None], ["6", "7"]]
    sheet.write_text("question,answer,completions\na,5,['#### 5' '#### 4']\n")
    assert "looks like a list" in cli("analyze", sheet).error


@pytest.mark.parametrize("wrap", [str, lambda text: [text]])
def test_a_row_for_each_sample(cli, jsonl, wrap):
    rows = [{"question": q, "answer": 1, "completions": wrap(f"#### {n}")} for n in (1, 1, 2) for q in "ab"]
    assert answers(cli, jsonl(rows)) == [["1", "1", "2"]] * 2


@pytest.mark.parametrize("is_log", [True, False])
def test_a_repeated_problem_counts_once(cli, jsonl, is_log):
    rows = [
        {"question": q, "answer": 1, "completions": ["1", "2"]} | ({"doc_id": q} if is_log else {})
        for q in "abab"
    ]
    assert answers(cli, jsonl(rows)) == [["1", "2"]] * 2


def test_a_null_completion_abstains(cli, jsonl):
    row = {"question": "a", "answer": 1, "greedy": "1", "completions": [None, {"text": None}, "1"]}
    assert answers(cli, jsonl([row, row | {"question": "b", "greedy": None}])) == [[None, None, "1"]] * 2
