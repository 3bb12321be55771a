"""`ask`."""

import json
from collections import deque
from typing import NamedTuple

import numpy as np
import pytest
from decoding import REQUESTS, assert_matches_mlx_lm, complete, decoder
from samples import SHIPPED
from stand_in import reply

import self_consistency as sc
from self_consistency_addons import asking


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


@pytest.mark.parametrize(
    "question, replies, answer",
    [
        ("Which city held the 2012 Summer Olympics?", ["In 2012 it was London.\n#### London"], "london"),
        ("Which city held the 2012 Summer Olympics?", ["London held the games of 2012, as we know."], None),
        ("Is 57 prime?", ["57 = 3 * 19\n#### No", "No, it is 3 times 19.", "#### 57 is not prime"], "no"),
        ("How many legs has a spider?", ["#### 8 legs", "#### 8.0", "I count them, and find 8 in all."], "8"),
        ("Which film won in 2008?", ["#### No Country for Old Men"], "no country for old men"),
        ("Which film has a jury?", ["#### 12 Angry Men"], "12 angry men"),
        ("Which film has a virus?", ["The answer is 12 Monkeys."], "12 monkeys"),
        ("If P(A) = 0.3 and P(B) = 0.5, what is P(A)P(B)?", ["#### 0.15"], "0.15"),
        ("Plan A: $5. Plan B: $7. What do both cost?", ["#### $12"], "12"),
        ("Which is red? (A) sky (B) blood", ["#### (B)", "The answer is blood."], "B"),
        ("What is two and three?", ["Hmm.", "Hmm.", "#### 5"], "5"),
    ],
)
def test_with_no_gold_answers_the_replies_give_the_type(cli, server, jsonl, question, replies, answer):
    server.respond = lambda body: reply(replies[(len(server.requests) - 1) % len(replies)])
    asked = cli("ask", question, "--base-url", server.url, "--samples", 3, "--batch-size", 1, "--json").json
    pool = jsonl([{"question": question, "completions": replies}])
    assert asked["answer"] == cli("show", pool, 0, "--json").json["answer"] == answer
    assert "number" not in json.dumps(server.bodies[0]["messages"])


def test_with_no_two_votes_alike_no_winner_is_named(cli, server, script):
    script("3-5-")
    ask = ["ask", "What is 2 + 3?", "--base-url", server.url, "--send-seeds", "--samples"]
    for samples in (2, 4):
        text = cli(*ask, samples).out
        assert text.startswith("No agreement") and "Answer" not in text and "Reason" not in text


def test_early_stopping_saves_a_fifth_of_the_steps_of_the_shipped_run():
    shipped = sc.load(SHIPPED)

    class Lockstep(NamedTuple):
        problem: int
        steps: list
        settings: sc.Settings = sc.Settings()

        def generate(self, queue, tick, until):
            assert len(queue) == 20
            replies = {request: shipped.completions[self.problem, request.sample] for request in queue}
            for request in sorted(replies, key=lambda request: replies[request].tokens):
                self.steps.append(replies[request].tokens)
                yield request, replies[request]
                if until(request, replies[request]):
                    return

    def steps_and_credit(index, plan):
        run, engine = sc.Run("q", "number", [shipped.problems[index]], has_greedy=False), Lockstep(index, [])
        asking.draw_together(run, plan, engine)
        leading = sc.inspect(run, 0)["winners"]
        return engine.steps[-1], (run.problems[0].gold in leading) / max(1, len(leading))

    plain, stopped = (
        np.array([steps_and_credit(index, plan) for index in range(150)])
        for plan in (sc.Plan(), sc.Plan(early_stop=0.95))
    )
    assert (stopped[:, 0] <= plain[:, 0]).all() and stopped[:, 0].sum() <= 0.8 * plain[:, 0].sum()
    assert abs(stopped[:, 1].mean() - plain[:, 1].mean()) <= 0.005


def test_the_decoder_stops_when_it_is_told(model):
    batched, ticks = decoder(model, 20, temperature=5, top_p=1), []
    given = dict(batched.generate(deque(REQUESTS), ticks.append, lambda *_: True))
    assert len(ticks) == min(completion.tokens for completion in complete(batched).values())
    assert_matches_mlx_lm(batched, given)
