"""`show`."""

import shutil
import subprocess
import sys
from pathlib import Path

from samples import SHIPPED, path

import self_consistency as sc
from self_consistency_addons import showing

ESCAPE = "\x1b]0;title\x07\x9b2J\u202e"


def test_show_groups_completions_under_their_answers(cli, jsonl):
    samples = ["One.\n#### 1", "Two.\n#### 2", path("Three", 3, finish="length"), "Four.\n#### 2"]
    file = jsonl([{"question": "How many?", "answer": 1, "completions": samples}])
    text = cli("show", file, 0, "--all").out
    parts = [
        "How many?",
        "Gold answer: 1",
        "2 " + "█" * 4 + " 2",
        "## 2: 2 of 4",
        "Two.",
        "Four.",
        "## 1:",
        "CUT OFF",
    ]
    assert [text.index(part) for part in parts] == sorted(text.index(part) for part in parts)
    assert "problems 0 to 0" in cli("show", file, 1).error


def test_model_text_stays_text(cli, jsonl):
    file = jsonl([{"question": ESCAPE, "completions": [f"#### <b>|{ESCAPE}x"]}], f"{ESCAPE}.jsonl")
    for args in (
        ["show", file, 0],
        ["show", file, 0, "--all"],
        ["analyze", file],
        ["analyze", file, "--json"],
        ["show", file, 9],
    ):
        _, out, err = cli(*args, "--answer-type", "text")
        assert (out + err).replace("\n", "").isprintable()
    assert r"b>\|" in cli("analyze", file, "--answer-type", "text").out


def test_by_default_it_shows_the_last_run_on_one_screen(cli, monkeypatch):
    monkeypatch.setenv("LINES", "24")
    monkeypatch.setenv("COLUMNS", "80")
    Path("results").mkdir()
    shutil.copy(SHIPPED, "results")
    run = sc.load(SHIPPED)
    assert cli("show", 61).out.count("\n## ") == 2  # the winner, and the gold answer
    for problem in range(150):
        lines = showing.format_summary(sc.inspect(run, problem), 80, 24).split("\n")
        assert len(lines) < 24 and max(map(sc.display_width, lines)) <= 80


def test_it_ends_quietly_in_a_pipe():
    command = [sys.executable, sc.__file__, "show", SHIPPED, "3", "--all"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert not process.stderr.read()
    assert process.returncode == 0
