"""Fixtures for the add-ons."""

import time

import pytest
from samples import stating
from stand_in import StandIn, reply

import self_consistency as sc


@pytest.fixture
def server():
    with StandIn() as running:
        yield running


@pytest.fixture
def run_args(server):
    """Three problems and four samples from the stand-in server, into cache.jsonl."""
    sizes = ["--limit", "3", "--samples", "4", "--trials", "5", "--resamples", "20"]
    return ["run", "--base-url", server.url, "--send-seeds", "--out", "cache.jsonl", *sizes]


@pytest.fixture
def pool(jsonl):
    """A plain pool from "greedy:samples" strings. The gold answer is 1, and "-" abstains."""

    def write(*problems, name="pool.jsonl"):
        rows = [
            {"question": f"q{index}", "answer": "1", "greedy": stating(votes[0])}
            | {"completions": [stating(digit) for digit in votes[2:]]}
            for index, votes in enumerate(problems)
        ]
        return jsonl(rows, name)

    return write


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
