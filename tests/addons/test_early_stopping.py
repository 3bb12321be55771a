"""`run --early-stop`, on scripted answers."""

import json
from pathlib import Path

from decoding import assert_same_samples
from stand_in import reply

import self_consistency as sc


def test_it_stops_in_sample_order_and_a_plain_run_fills_the_pools(cli, run_args, server, script, jsonl):
    script("1112222222", "9111122222", "-1-1112222", "1212121212")
    data = jsonl([{"question": f"q{index}", "answer": 1} for index in range(4)])
    run = [*run_args, "--data", data, "--limit", 4, "--samples", 10, "--json"]
    stopped = cli(*run, "--early-stop", 0.95).json
    assert [len(problem["answers"]) for problem in stopped["per_problem"]] == [3, 5, 4, 10]
    assert len(server.requests) == 22 + 4
    assert stopped["majority"] is None and stopped["cost"]["stopped"]["tokens"] == 220
    assert (stopped["early_stop"]["accuracy"], stopped["early_stop"]["samples"]) == (3.5 / 4, 22 / 4)
    assert cli("analyze", "cache.jsonl", "--json").json["majority"] is None
    assert "maj@10" not in cli("analyze", "cache.jsonl").out
    assert cli("compare", "cache.jsonl", "cache.jsonl", "--json").json["final_vote"]["a"] == 3.5 / 4
    cli(*run)
    assert len(server.requests) == 44 + 1  # one asks which model it serves
    assert cli("analyze", "cache.jsonl", "--json").json["majority"]["10"]["accuracy"] == 1 / 4


def test_a_leader_that_cannot_be_overtaken_stops_a_problem(cli, run_args, server, script):
    script("1213141111")  # never confident at 0.999, but 5-1 with two to go
    result = cli(*run_args, "--limit", 1, "--samples", 10, "--early-stop", 0.999, "--json").json
    assert result["per_problem"][0]["answers"] == list("12131411") and len(server.requests) == 9


def test_early_stopping_draws_the_same_samples_as_a_full_run(cli, model):
    run = ["run", "--model", model, "--max-tokens", 40, "--limit", 4, "--samples", 12, "--batch-size", 6]
    cli(*run, "--out", "whole.jsonl")
    cli(*run, "--out", "early.jsonl", "--early-stop", 0.7)
    early, whole = (sc.load(name).completions for name in ("early.jsonl", "whole.jsonl"))
    assert 8 <= len(early) < len(whole)
    assert_same_samples(early, whole, model)


def test_a_cache_that_stopped_under_the_beta_rule_keeps_its_votes(cli, run_args, server, script, jsonl):
    script("1111222222", "2111111222")
    run = [
        *run_args,
        "--data",
        jsonl([{"question": q, "answer": 1} for q in "ab"]),
        "--samples",
        10,
        "--json",
    ]
    cli(*run)
    lines = [json.loads(line) for line in Path("cache.jsonl").read_text().splitlines()]
    lines = [
        line for line in lines if "sample" not in line or (line["sample"] or 0) < (4, 7)[line["problem"]]
    ]
    next(line for line in lines if "plan" in line)["plan"]["early_stop"] = 0.95
    jsonl(lines, "cache.jsonl")
    for result in (cli("analyze", "cache.jsonl", "--json").json, cli(*run, "--early-stop", 0.95).json):
        assert [len(problem["answers"]) for problem in result["per_problem"]] == [4, 7]
    assert len(sc.load("cache.jsonl").completions) == 13


def test_a_late_reply_leaves_no_earlier_problem_unfinished(cli, run_args, server, jsonl):
    def respond(body):
        if "second" in json.dumps(body):  # which shows that the cut-off replies were thinking
            return reply("Hmm.</think>#### 1")
        return reply("The answer is 1. But", "length" if body["temperature"] else "stop")

    server.respond = respond
    data = jsonl([{"question": q, "answer": 1} for q in ("first", "second")])
    result = cli(
        *run_args, "--data", data, "--samples", 10, "--early-stop", 0.9, "--batch-size", 1, "--json"
    ).json
    assert (result["problems"], result["per_problem"][0]["answers"]) == (2, [None] * 10)
