"""Small runs, written out by hand."""

import json
import random
from collections import deque
from pathlib import Path

import pytest

import self_consistency as sc

DATA = Path(__file__).with_name("data")
# Kept, rescued, broken, tied; then stuck: systematic, mixed, scattered, and with no votes.
EVERY_OUTCOME = ["1:11111", "2:1112-", "1:22213", "2:12213", "2:2223-", "2:22345", "2:23456", "-:-----"]


def stating(digit):
    return "No idea." if digit == "-" else f"#### {digit}"


def path(text, tokens, logprob=-1, finish="stop"):
    return {"text": text, "tokens": tokens, "logprob": logprob, "finish": finish}


def assert_parser_never_raises(answer_type):
    pieces = [*"0159 .,/-−$={}()*\n\"'e:½٣²\x00\ud800", "####", r"\boxed{", r"\frac{", "<think>"]
    pieces += ["</think>", "The answer is ", "Final answer:", "\nQ:", "yes", "(a)", "答えは", "\nStep "]
    pieces += [*"万千^√৩", " million", "MILLION", r"\text{", "<|end|>"]
    chance = random.Random(0)
    for _ in range(3000):
        text = "".join(chance.choices(pieces, k=chance.randrange(14)))
        answer = sc.extract_answer(text, answer_type, chance.choice(["stop", "length"]), text)
        assert answer is None or (isinstance(answer, str) and answer)


def misreads(*types):
    """Model-labelled cases. Any of `expected` is right; with `never`, anything else is."""
    cases = [json.loads(line) for line in (DATA / "misreads.jsonl").read_text().splitlines()]
    return [pytest.param(case, id=case["kind"]) for case in cases if case["type"] in types]


def assert_is_read_rightly(case):
    answer = sc.extract_answer(case["text"], case["type"], case["finish"], case["question"])
    assert answer not in case["never"] if "never" in case else answer in case["expected"]


RELEASED = DATA / "format-1.jsonl"


def released_cache(model, ending="the final number", drawn_by=None, **changes):
    """As the first release wrote it, with its first problem."""
    lines = [json.loads(line) for line in RELEASED.read_text().splitlines()]
    prompt = (
        f"Solve this problem step by step. On the last line, write #### and then {ending}.\n\n{{question}}"
    )
    lines[0]["settings"] |= {"model": model, "prompt": prompt, "answer_type": changes.pop("type", "number")}
    lines[1] |= changes
    if drawn_by:  # its log-probabilities are made up, so replace them with that model's own
        settings = sc.Settings(drawn_by, prompt, max_tokens=8)
        problems = [sc.Problem(lines[1]["question"], None)]
        engine = sc.Decoder(settings, sc.Runtime(), sc.fill_prompts(settings, "number", problems))
        [(_, greedy)] = engine.generate(deque([sc.Request(0, None)]), lambda tokens: None)
        lines[4] |= greedy._asdict()
        lines[3]["logprob"] = None
    path = Path("results/m-data-t0.7-0123abcd.jsonl")
    path.parent.mkdir()
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


[SHIPPED] = (Path(__file__).parents[1] / "results").glob("SmolLM2-1.7B-*-a8781117.jsonl")
