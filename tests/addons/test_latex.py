"""The answer type `math`."""

import itertools
import sys
import time
from pathlib import Path

import pytest

from self_consistency_addons import formulas


@pytest.fixture
def answers(cli, jsonl):
    def read(gold, *replies):
        rows = [{"question": "q", "answer": gold, "completions": replies}]
        rows.append({"question": "r", "answer": r"\sqrt{7}", "completions": ["1"] * len(replies)})
        result = cli("analyze", jsonl(rows), "--json").json
        assert result["answer_type"] == "math"
        return result["per_problem"][0]["answers"]

    return read


def boxed(*expressions):
    return [rf"So \boxed{{{expression}}}." for expression in expressions]


@pytest.mark.parametrize(
    "gold, same, different",
    [
        (r"2\sqrt{3}", r"\sqrt{12}", "2"),
        (r"\frac{1}{2}", "0.5", r"\frac13"),
        ("x^2+2x+1", "(1+x)^2", "x^2+1"),
        (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)", r"(\frac{\pi}{2},3)"),
        ("[2,5)", r"\left[2, 5\right)", "[2,5]"),
        ("1,-2", "-2, 1", "1"),
        (r"90^\circ", "90", "45"),
        (r"\text{Evelyn}", "Evelyn", r"\text{Carla}"),
        ("5", "x = 5", "x = 6"),
        ("25", "025", "250"),
        (r"1.6\times10^{-19}", r"16\cdot10^{-20}", r"9.1\times10^{-31}"),
        ("R-r", "-r+R", "0"),
        ("2t", "t+t", "2"),
        ("52_8", "52_{8}", "52_9"),
        (r"1+\frac{1}{2}+\cdots+n", r"1 + \frac{1}{2} + \ldots + n", r"\frac{1}{2}"),
        (r"4:30 \text{ p.m.}", r"4:30\text{ p.m.}", r"4:30 \text{ a.m.}"),
        (r"5\text{ cm}", r"5\ \mathrm{cm}", r"5\text{ km}"),
        ("x=5", "x = 2 + 3 = 5", "y=5"),
        ("x=5", "5", "6"),
        ("y=2x+1", "4x-2y+2=0", "y=2x-1"),
        ("(1,2]", r"1<x\le2", "1<x<2"),
        ("|x|", r"\sqrt{x^2}", "x"),
        ("10^{20}+1", "100000000000000000001", "10^{20}"),
        ("0", r"\sin^2 x+\cos^2 x-1", "10^{-70}"),
        ("3+4i", "(2+i)^2", "3-4i"),
        (r"\text{east}", "East", "seat"),
        ("2", r"2\text{ dollars}", r"2\text{ million}"),
        (r"\frac{\sqrt{2^{3}}}{2}", r"\sqrt2", r"\frac{\sqrt{2^{2}}}{2}"),
    ],
)
def test_an_equal_expression_is_right(answers, gold, same, different):
    assert answers(gold, *boxed(same, different)) == [gold, different]


def test_equal_wrong_answers_share_a_vote(answers):
    assert answers(r"\pi", *boxed(r"\sqrt{8}", r"2\sqrt2", r"\pi")) == [r"\sqrt{8}", r"\sqrt{8}", r"\pi"]


@pytest.mark.parametrize(
    "reply", [r"#### \sqrt{12}", r"The answer is $\sqrt{12}$. Done!", r"Thus the side is \(\sqrt{12}\)."]
)
def test_an_answer_needs_no_box(answers, reply):
    assert answers(r"2\sqrt{3}", reply) == [r"2\sqrt{3}"]


def test_a_monstrous_expression_cannot_hang_the_analysis(answers, monkeypatch):
    monkeypatch.setattr(formulas, "CPU_SECONDS", 1)
    monsters = ["9^{9^{9^{9}}}", "(10^{9})!", "(" * 90 + "1" + ")" * 90 + "+x"]
    assert answers(r"\pi", *boxed(*monsters, r"\pi")) == [*monsters, r"\pi"]


def test_a_reply_is_never_executed(answers):
    code = "open('ran','w')"
    replies = [
        *boxed(code, rf"\text{{{code}}}", rf"\operatorname{{{code}}}(1)", rf"x_{{{code}}}"),
        f"#### {code}",
    ]
    assert r"\pi" not in answers(r"\pi", *replies) and not Path("ran").exists()


def test_without_the_extra_nothing_is_sampled(cli, run_args, server, jsonl, monkeypatch):
    monkeypatch.setitem(sys.modules, "latex2sympy2_extended", None)
    data = jsonl([{"question": "q", "answer": r"\sqrt{2}"}])
    assert "pip install latex2sympy2-extended" in cli(*run_args, "--data", data).error and not server.requests


def test_the_vote_never_sees_the_gold_answer(answers):
    replies = boxed("x=5", "x=5", "y=5", "y=5", "7", "7", "7")
    assert answers("5", *replies) == ["5", "5", "y=5", "y=5", "7", "7", "7"]
    assert answers("7", *replies) == ["x=5", "x=5", "y=5", "y=5", "7", "7", "7"]


def test_a_pause_is_no_time_out_and_a_time_out_is_told(answers, cli, jsonl, monkeypatch):
    assert answers("4", *boxed("2^2")) == ["4"]  # which also warms the parser
    parse = formulas.parse
    monkeypatch.setattr(formulas, "CPU_SECONDS", 0.5)
    monkeypatch.setattr(formulas, "parse", lambda latex: time.sleep(0.7) or parse(latex))
    assert answers("4", *boxed("3+1")) == ["4"]
    monkeypatch.setattr(formulas, "parse", lambda latex: all(True for _ in itertools.count()))
    rows = [{"question": "q", "answer": r"\tau", "completions": boxed("1+1+1")}]
    assert "took too long" in cli("analyze", jsonl(rows), "--json").json["notes"][0]
