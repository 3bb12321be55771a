"""The script's own tests run with no add-on."""

from dataclasses import asdict

import pytest
from samples import path, stating
from scripted import Scripted

import self_consistency as sc


@pytest.fixture(autouse=True)
def no_addons(monkeypatch):
    monkeypatch.setattr(sc, "ADDONS", sc.Addons())


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(sc, "Decoder", Scripted)
    Scripted.requests.clear()
    return Scripted


@pytest.fixture
def run_args(engine):
    """Three problems and four samples from the scripted engine, into cache.jsonl."""
    sizes = ["--limit", "3", "--samples", "4", "--trials", "5", "--resamples", "20"]
    return ["run", "--model", "scripted", "--out", "cache.jsonl", *sizes]


@pytest.fixture
def cache(jsonl):
    """A cache from "greedy:samples" strings. The gold answer is 1, "-" abstains, and "/" is cut off."""

    def write(*problems):
        settings = asdict(sc.Settings("m")) | {"answer_type": "number"}
        lines = [{"format": sc.FORMAT, "version": 1, "settings": settings}]
        lines += [{"id": index, "question": f"q{index}", "answer": "1"} for index in range(len(problems))]
        lines.append({"plan": asdict(sc.Plan(len(problems[0]) - 2, len(problems)))})
        for problem, votes in enumerate(problems):
            for sample, digit in [(None, votes[0]), *enumerate(votes[2:])]:
                reply = path(stating(digit), 10, finish="length" if digit == "/" else "stop")
                lines.append({"problem": problem, "sample": sample, "seconds": 1} | reply)
        return jsonl(lines, "cache.jsonl")

    return write
