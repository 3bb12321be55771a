"""`run --early-stop` and `ask`, on scripted answers."""

import time

import pytest
from stand_in import reply

import self_consistency as sc


@pytest.fixture
def script(server):
    """Give each problem its answers, a digit for each sample. A 9 is slow; "-" abstains."""

    def install(*problems):
        answers = {
            int(sc.Request(problem, sample).random(0).integers(2**31)): digit
            for problem, digits in enumerate(problems)
            for sample, digit in [(None, "0"), *enumerate(digits)]
        }

        def respond(body):
            digit = answers[body["seed"]]
            time.sleep(0.1 * (digit == "9"))
            return reply(
                f"Reason {body['seed']}.\n#### {digit}" if digit != "-" else "I really cannot work this out."
            )

        server.respond = respond

    return install


def test_it_stops_in_sample_order_and_a_plain_run_fills_the_pools(cli, run_args, server, script, jsonl):
    script("1111222222", "9111111222", "-1-1112222", "1212121212")
    data = jsonl([{"question": f"q{index}", "answer": 1} for index in range(4)])
    run = [*run_args, "--data", data, "--limit", 4, "--samples", 10, "--json"]
    stopped = cli(*run, "--early-stop", 0.95).json
    assert [len(problem["answers"]) for problem in stopped["per_problem"]] == [4, 7, 6, 10]
    assert len(server.requests) == 27 + 4
    assert stopped["majority"] is None and stopped["cost"]["stopped"]["tokens"] == 270
    assert (stopped["early_stop"]["accuracy"], stopped["early_stop"]["samples"]) == (3.5 / 4, 27 / 4)
    assert cli("analyze", "cache.jsonl", "--json").json["majority"] is None
    assert "maj@10" not in cli("analyze", "cache.jsonl").out
    assert cli("compare", "cache.jsonl", "cache.jsonl", "--json").json["final_vote"]["a"] == 3.5 / 4
    cli(*run)
    assert len(server.requests) == 44
    assert cli("analyze", "cache.jsonl", "--json").json["majority"]["10"]["accuracy"] == 2 / 4


def test_a_leader_that_cannot_be_overtaken_stops_a_problem(cli, run_args, server, script):
    script("1213141111")  # never confident at 0.999, but 5-1 with two to go
    result = cli(*run_args, "--limit", 1, "--samples", 10, "--early-stop", 0.999, "--json").json
    assert result["per_problem"][0]["answers"] == list("12131411") and len(server.requests) == 9


def test_ask_gives_the_winner_and_one_of_its_paths(cli, server, script):
    script("3-551")
    ask = ["ask", "What is 2 + 3?", "--base-url", server.url, "--send-seeds", "--samples", 5]
    result = cli(*ask, "--json").json
    assert (result["answer"], result["tie"], result["votes"]) == ("5", False, {"5": 2, "3": 1, "1": 1})
    assert result["path"]["text"].endswith("#### 5") and len(server.requests) == 5
    assert cli(*ask).out.startswith("Answer: 5 (2 of 5 votes)")


@pytest.mark.parametrize(
    "digits, verdict", [("3553", "Tie: 3, 5 (2 of 4 votes each)"), ("----", "No answer")]
)
def test_ask_claims_no_winner_where_there_is_none(cli, server, script, digits, verdict):
    script(digits)
    ask = ["ask", "What is 2 + 3?", "--base-url", server.url, "--send-seeds", "--samples", 4]
    assert cli(*ask).out.startswith(verdict) and cli(*ask, "--json").json["answer"] is None
