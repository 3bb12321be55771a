import json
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


def test_the_report_says_what_it_knows_of_cut_off_samples(cli, pool, jsonl):
    unknown = cli("analyze", pool("1:12"))
    assert "does not say" in " ".join(unknown.out.split()) and "0 were cut off" not in unknown.out
    rows = [{"question": "q", "answer": 1, "completions": [path("1", 1), path("So", 9, finish="length")]}]
    _, opening, *_ = cli("analyze", jsonl(rows)).out.split("\n\n")
    assert opening.startswith("These figures measure the token limit")


def test_each_vote_is_paired_with_the_one_before(cli, pool):
    file = pool(*EVERY_OUTCOME)
    one, three, five = cli("analyze", file, "--json").json["majority"].values()
    assert one["step_gain"] is None and five["step_gain"] == pytest.approx(
        five["accuracy"] - three["accuracy"]
    )
    assert five["step_gain_ci"][0] < five["step_gain"] < five["step_gain_ci"][1]
    headings = [line for line in cli("analyze", file).out.splitlines() if line.startswith("## ")]
    assert headings[:3] == [
        "## Accuracy, %",
        "## The vote against greedy",
        "## What each larger vote adds, points",
    ]


def test_waits_come_from_stored_timings_and_lengths(cli):
    cache = (Path(__file__).with_name("data") / "format-1.jsonl").read_text()
    Path("cache.jsonl").write_text(cache)
    assert "Together" not in cli("analyze", "cache.jsonl").out
    timings = {"device": "chip", "prefill": 1, "rows": [1, 2], "step": [0.5, 0.75]}
    line = {"plan": {"samples": 2, "limit": 1, "early_stop": None}, "device": "chip", "timings": timings}
    Path("cache.jsonl").write_text(cache + json.dumps(line))
    cost = cli("analyze", "cache.jsonl", "--json").json["cost"]  # of samples with 4 and 8 tokens
    assert [cost[n]["wait_seconds"] for n in "12"] == [1 + 6 * 0.5, 1 + 4 * 0.75 + 4 * 0.5]
    assert [cost[n]["one_at_a_time_seconds"] for n in "12"] == [1 + 6 * 0.5, 1 + 12 * 0.5]
    text = " ".join(cli("analyze", "cache.jsonl").out.split())
    assert "| 7.0 s | 6.0 s | 1.5x |" in text and "timed on chip" in text and "measured on example" in text


def test_retime_adds_timings_and_no_samples(cli, tiny):
    run = ["run", "--model", tiny(), "--limit", 1, "--samples", 3, "--max-tokens", 4, "--out", "c", "--json"]
    first, before = cli(*run).json, Path("c").read_text()
    assert cli(*run, "--retime", "--samples", 1).status == 0
    again = cli(*run).json
    [added] = Path("c").read_text().removeprefix(before).splitlines()
    assert json.loads(added)["timings"]["rows"] == [1, 2, 3] and again["cost"]["3"]["wait_seconds"] > 0
    assert again["cost"]["total"] == first["cost"]["total"]


def test_from_a_notebook(pool):
    run = sc.load(pool(*EVERY_OUTCOME))
    figure = sc.plot(sc.analyze(run), "a.pdf")
    assert len(repr(run)) < 300 and b"/Type3" not in Path("a.pdf").read_bytes()
    assert "Data: pool.jsonl. Answer type: number." in figure.get_suptitle()
    assert sum("early" in text.get_text() for text in figure.legends[0].texts) == 1


@pytest.mark.parametrize("name, start", [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.PDF", b"%PDF")])
def test_plot(cli, pool, name, start):
    assert cli("analyze", pool(*EVERY_OUTCOME, name="$\\bad{$.jsonl"), "--plot", name).status == 0
    assert Path(name).read_bytes().startswith(start)


def test_a_plot_that_cannot_be_made_is_refused_before_sampling(cli, run_args, server, monkeypatch):
    assert ".png" in cli(*run_args, "--plot", "cache.jsonl").error
    monkeypatch.setitem(sys.modules, "matplotlib", None)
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
