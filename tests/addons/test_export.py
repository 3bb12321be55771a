"""`--csv`."""

import csv
from pathlib import Path

import numpy as np
import pytest
from samples import SHIPPED

import self_consistency as sc


def exported(name="out.csv"):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_row_for_each_completion_analysed(cli):
    result = cli("analyze", SHIPPED, "--csv", "out.csv", "--samples", 5, "--json").json
    rows, run = exported(), sc.load(SHIPPED)
    assert list(rows[0]) == [
        "problem",
        "question",
        "gold",
        "sample",
        "answer",
        "right",
        "tokens",
        "logprob",
        "finish",
        "text",
    ]
    assert len(rows) == 150 * 6 and rows[1]["text"].lstrip("'") == run.completions[0, 0].text
    for is_greedy, estimate in ((True, result["greedy"]), (False, result["majority"]["1"])):
        right = [int(row["right"]) for row in rows if (row["sample"] == "") == is_greedy]
        assert np.mean(right) == pytest.approx(estimate["accuracy"])


def test_text_is_never_a_formula(cli, jsonl):
    texts = ["=1+1", " @SUM(A1)", "- a\n#### -5", "\t+1", "#### =A1", '卵, "x"\r\n']
    file = jsonl([{"question": "=cmd", "answer": "-5", "completions": texts}])
    cli("analyze", file, "--answer-type", "text", "--csv", "out.csv")
    rows = exported()
    assert [row["text"] for row in rows] == ["'" + text for text in texts[:4]] + texts[4:]
    assert (rows[0]["question"], rows[2]["gold"], rows[2]["answer"], rows[4]["answer"]) == (
        "'=cmd",
        "-5",
        "-5",
        "'=a1",
    )


def test_it_overwrites_no_input_and_is_checked_before_sampling(cli, run_args, server):
    Path("in.csv").write_text(sheet := "question,answer,completions\nq,1,1\n")
    assert "would overwrite" in cli("analyze", "in.csv", "--csv", "./in.csv").error
    assert "would overwrite" in cli(*run_args, "--data", "in.csv", "--csv", "in.csv").error
    assert "folder that exists" in cli(*run_args, "--csv", "no/out.csv").error
    assert Path("in.csv").read_text() == sheet and not server.requests
    assert cli(*run_args, "--csv", "out.csv").status == 0 and len(exported()) == 15
