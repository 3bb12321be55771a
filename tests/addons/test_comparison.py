from pathlib import Path

import pytest


def test_problems_are_paired_by_question(cli, pool):
    first = pool("1:111", "2:222", "2:121", name="a.jsonl")
    second = pool("1:11111", "1:11111", name="b.jsonl")
    second.write_text("".join(reversed(second.read_text().splitlines(keepends=True))))
    result = cli("compare", first, second, "--json").json
    assert result["problems"] == 2 and list(result["majority"]) == ["1", "3"]
    assert result["greedy"] == result["majority"]["3"]
    assert result["greedy"].items() >= {"a": 0.5, "b": 1, "difference": 0.5}.items()
    second.write_text(second.read_text().replace(': "q', ': "other'))
    assert "share no" in cli("compare", first, second).error


def test_it_names_the_settings_that_differ(cli, run_args):
    cli(*run_args)
    cli(*run_args, "--out", "hot.jsonl", "--temperature", "1")
    cli(*run_args, "--out", "early.jsonl", "--samples", 5, "--early-stop", 0.9)
    assert cli("compare", "cache.jsonl", "hot.jsonl", "--json").json["settings"] == {"temperature": [0.7, 1]}
    assert "The settings are the same" in cli("compare", "cache.jsonl", "cache.jsonl").out
    text = cli("compare", "cache.jsonl", "hot.jsonl", "early.jsonl", "--plot", "sweep.png").out
    assert (
        "--temperature: 0.7 in A, 1.0 in B, 0.7 in C" in text and "--samples: 4 in A, 4 in B, 5 in C" in text
    )
    assert "--early-stop: null in A, null in B, 0.9 in C" in text and "the same" not in text
    assert Path("sweep.png").exists()


def test_each_run_has_its_own_vote_and_cost(cli, run_args):
    for samples in (1, 4, 7):
        cli(*run_args, "--out", f"{samples}.jsonl", "--samples", samples)
    files = ["1.jsonl", "4.jsonl", "7.jsonl"]
    runs = cli("compare", *files, "--json").json["runs"]
    alone = [cli("analyze", file, "--json").json for file in files]
    assert [run["tokens"] for run in runs] == [10, 40, 70] and runs[0]["vote"]["gain"] is None
    for run, result in zip(runs, alone, strict=True):
        whole = result["majority"][str(run["pool"])]
        assert (run["vote"]["accuracy"], run["vote"]["ci"]) == (whole["accuracy"], whole["ci"])
        assert run["seconds"] == pytest.approx(result["cost"][str(run["pool"])]["estimated_seconds"] / 3)
        assert (run["vote"]["gain"] or 0) == pytest.approx(whole["accuracy"] - runs[0]["vote"]["accuracy"])
