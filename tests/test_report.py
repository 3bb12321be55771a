import subprocess
import sys
from pathlib import Path

import pytest

import self_consistency as sc

# Kept, rescued, broken, tied; then stuck: systematic, mixed, scattered, and with no votes.
EVERY_OUTCOME = ["1:11111", "2:1112-", "1:22213", "2:12213", "2:2223-", "2:22345", "2:23456", "-:-----"]
ESCAPE = "\x1b]0;title\x07\x9b2J\u202e"


def path(text, tokens, logprob=-1, finish="stop"):
    return {"text": text, "tokens": tokens, "logprob": logprob, "finish": finish}


def test_outcomes_and_accuracy(cli, pool):
    result = cli("analyze", pool(*EVERY_OUTCOME), "--json").json
    assert (result["problems"], result["pool"], result["unparsed"]) == (8, 5, 7)
    assert result["outcomes"] == {"kept": 1, "rescued": 1, "broken": 1, "tied": 1, "stuck": 4}
    assert result["stuck"] == {"systematic": 1, "mixed": 1, "scattered": 2}
    assert result["greedy"]["accuracy"] == 2 / 8
    assert list(result["majority"]) == ["1", "3", "5"]
    assert result["majority"]["1"]["accuracy"] == pytest.approx(11 / 40)
    whole = result["majority"]["5"]
    assert (whole["accuracy"], whole["gain"], whole["pass"]) == (2.5 / 8, 0.5 / 8, 4 / 8)
    assert result["per_problem"][1]["answers"] == ["1", "1", "1", "2", None]
    assert result["weighting"] is None and result["cost"] is None
    bands = [(band["problems"], band["accuracy"]) for band in result["agreement"]]
    assert bands == [(2, 0), (2, 0.25), (3, 1 / 3), (0, None), (1, 1)]


def test_ties_first_follows_the_stored_order(cli, pool):
    result = cli("analyze", pool("2:1221", "2:2112"), "--ties", "first", "--json").json
    assert [problem["outcome"] for problem in result["per_problem"]] == ["rescued", "stuck"]


def test_the_text_fits_a_terminal_and_names_the_failures(cli, pool):
    text = cli("analyze", pool(*EVERY_OUTCOME)).out
    assert max(map(len, text.splitlines())) <= 80
    assert "Broken ids: 2" in text and "Systematic ids: 4" in text


def test_no_vote_is_larger_than_its_pool(cli, pool):
    uneven = pool("1:111", "1:11111", "1:")
    result = cli("analyze", uneven, "--json").json
    assert (list(result["majority"]), result["problems"], result["unfinished"]) == (["1", "3"], 2, 1)
    assert "--n must be from 1 to the size of the pool, 3" in cli("analyze", uneven, "--n", "5").error


def test_identical_samples_get_a_warning(cli, pool):
    assert "identical" in cli("analyze", pool("1:222")).err
    assert not cli("analyze", pool("1:223")).err


def test_cost_and_weighting_of_a_plain_pool(cli, jsonl):
    samples = [
        path("#### 1", 10, -1),
        path("#### 2", 20, -9),
        path("#### 2", 60, -9),
        path("so 1", 30, -1, "length"),
    ]
    result = cli("analyze", jsonl([{"question": "q", "answer": 1, "completions": samples}]), "--json").json
    assert result["cost"]["3"].items() >= {"completions": 3, "tokens": 90, "estimated_seconds": None}.items()
    assert result["cost"]["total"] == {"completions": 4, "tokens": 120, "seconds": None}
    assert (result["truncated"], result["greedy"], result["outcomes"]) == (1, None, None)
    assert result["weighting"]["majority"]["accuracy"] == 0
    assert result["weighting"]["sum_unnormalized"]["accuracy"] == 1


def test_without_gold_answers_it_reports_winners(cli, jsonl):
    rows = [{"question": "1 + 1?", "completions": texts} for texts in (["2", "2", "3", "2"], ["4", "5"] * 2)]
    result = cli("analyze", jsonl(rows), "--json").json
    assert [(p["winners"], p["agreement"]) for p in result["per_problem"]] == [
        (["2"], 0.75),
        (["4", "5"], 0.5),
    ]
    assert result["majority"] is None and "tie: 4, 5" in cli("analyze", jsonl(rows)).out


def test_show_groups_completions_under_their_answers(cli, jsonl):
    samples = ["One.\n#### 1", "Two.\n#### 2", path("Three", 3, finish="length"), "Four.\n#### 2"]
    file = jsonl([{"question": "How many?", "answer": 1, "completions": samples}])
    text = cli("show", file, 0).out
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
    for args in (["show", file, 0], ["analyze", file], ["analyze", file, "--json"], ["show", file, 9]):
        _, out, err = cli(*args, "--answer-type", "text")
        assert (out + err).replace("\n", "").isprintable()
    assert r"b>\|" in cli("analyze", file, "--answer-type", "text").out


def test_compare_pairs_problems_by_question(cli, pool):
    first, second = (
        pool("1:111", "2:222", "2:121", name="a.jsonl"),
        pool("1:11111", "1:11111", name="b.jsonl"),
    )
    second.write_text("".join(reversed(second.read_text().splitlines(keepends=True))))
    result = cli("compare", first, second, "--json").json
    assert result["problems"] == 2 and list(result["majority"]) == ["1", "3"]
    assert result["greedy"] == result["majority"]["3"] == {"a": 0.5, "b": 1, "difference": 0.5, "ci": [0, 1]}
    second.write_text(second.read_text().replace(': "q', ': "other'))
    assert "share no" in cli("compare", first, second).error


def test_compare_names_the_settings_that_differ(cli, run_args):
    cli(*run_args)
    cli(*run_args, "--out", "hot.jsonl", "--temperature", "1")
    assert cli("compare", "cache.jsonl", "hot.jsonl", "--json").json["settings"] == {"temperature": [0.7, 1]}
    assert "--temperature: 0.7 in A, 1.0 in B" in cli("compare", "cache.jsonl", "hot.jsonl").out


@pytest.mark.parametrize("name, start", [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.PDF", b"%PDF")])
def test_plot(cli, pool, name, start):
    assert cli("analyze", pool(*EVERY_OUTCOME, name="$\\bad{$.jsonl"), "--plot", name).status == 0
    assert Path(name).read_bytes().startswith(start)


def test_a_plot_that_cannot_be_made_is_refused_before_sampling(cli, run_args, server, monkeypatch):
    assert ".png" in cli(*run_args, "--plot", "cache.jsonl").error
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in cli(*run_args, "--plot", "a.png").error
    assert not server.requests


@pytest.mark.parametrize(
    "flag, value",
    [("--samples", 0), ("--samples", 10**6), ("--temperature", "nan"), ("--top-p", 1.5), ("--seed", -1),
     ("--n", "3,x"), ("--n", 21), ("--resamples", 10**9), ("--early-stop", 1), ("--ties", "last"),
     ("--extra", "[1]"), ("--extra", '{"a": 1}'), ("--base-url", "localhost:80")],
)  # fmt: skip
def test_bad_flag_values_are_named(cli, flag, value):
    assert flag in cli("run", flag, value).error


def test_analysis_and_a_finished_run_need_no_mlx(cli, tiny):
    run = ["run", "--model", tiny(), "--limit", "1", "--samples", "2", "--max-tokens", "3"]
    report = cli(*run).out
    blocked = "import sys; sys.modules.update(mlx=None, mlx_lm=None)\n"
    blocked += "import self_consistency as sc; sys.exit(sc.main())"
    for args in (["analyze"], run):
        assert subprocess.check_output([sys.executable, "-c", blocked, *args], text=True) == report


def test_a_closed_pipe_gets_one_line(pool):
    command = [sys.executable, sc.__file__, "analyze", pool("1:12")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        [message] = process.stderr.read().splitlines()
    assert "pipe closed" in message and process.returncode == 141


def test_one_of_anything_is_singular(cli, pool):
    path = pool("1:1")
    assert "1 problem, 1 sample each. Of 1 sample," in cli("analyze", path).out
    assert "on 1 shared problem\n" in cli("compare", path, path).out
