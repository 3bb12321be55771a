import json
import random
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from decoding import decoder, plant
from samples import DATA, EVERY_OUTCOME

import self_consistency as sc


def test_outcomes_and_accuracy(cli, cache):
    result = cli("analyze", cache(*EVERY_OUTCOME), "--json").json
    assert (result["problems"], result["pool"], result["unparsed"]) == (8, 5, 7)
    assert result["outcomes"] == {"kept": 1, "rescued": 1, "broken": 1, "tied": 1, "stuck": 4}
    assert result["stuck"] == {"systematic": 1, "mixed": 1, "scattered": 2}
    assert result["greedy"]["accuracy"] == 2 / 8
    assert list(result["majority"]) == ["1", "3", "5"]
    assert result["majority"]["1"]["accuracy"] == pytest.approx(11 / 40)
    whole = result["majority"]["5"]
    assert (whole["accuracy"], whole["gain"], whole["pass"]) == (2.5 / 8, 0.5 / 8, 4 / 8)
    assert result["per_problem"][1]["answers"] == ["1", "1", "1", "2", None]


def test_ties_first_follows_the_stored_order(cli, cache):
    result = cli("analyze", cache("2:1221", "2:2112"), "--ties", "first", "--json").json
    assert [problem["outcome"] for problem in result["per_problem"]] == ["rescued", "stuck"]


def test_the_text_fits_a_terminal_and_names_the_failures(cli, cache):
    text = cli("analyze", cache(*EVERY_OUTCOME)).out
    assert max(map(len, text.splitlines())) <= 80
    assert "Rescued ids: 1" in text and "Broken ids: 2" in text and "Systematic ids: 4" in text


def test_identical_samples_get_a_warning(cli, cache):
    assert "identical" in cli("analyze", cache("1:222")).err
    assert not cli("analyze", cache("1:223")).err


def test_each_vote_is_paired_with_the_one_before(cli, cache):
    file = cache(*EVERY_OUTCOME)
    one, three, five = cli("analyze", file, "--json").json["majority"].values()
    assert one["step_gain"] is None and five["step_gain"] == pytest.approx(
        five["accuracy"] - three["accuracy"]
    )
    assert five["step_gain_ci"][0] < five["step_gain"] < five["step_gain_ci"][1]
    headings = [line for line in cli("analyze", file).out.splitlines() if line.startswith("## ")]
    assert headings[-1] == "## What each larger vote adds, points"


def test_waits_come_from_stored_timings_and_lengths(cli):
    cache = (DATA / "format-1.jsonl").read_text()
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


def test_retime_adds_timings_and_no_samples(cli, tiny, monkeypatch):
    plant(
        monkeypatch, sc, "seconds_for", lambda timed, work, most: timed(work, most) and 0.01
    )  # a quiet machine
    run = ["run", "--model", tiny(), "--limit", 1, "--samples", 3, "--max-tokens", 4, "--out", "c", "--json"]
    first, before = cli(*run).json, Path("c").read_text()
    assert cli(*run, "--retime", "--samples", 1).status == 0
    again = cli(*run).json
    [added] = Path("c").read_text().removeprefix(before).splitlines()
    assert json.loads(added)["timings"]["rows"] == [1, 2, 3] and again["cost"]["3"]["wait_seconds"] > 0
    assert again["cost"]["total"] == first["cost"]["total"]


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
    blocked += "import self_consistency as sc; sc.ADDONS = sc.Addons(); sys.exit(sc.main())"
    for args in (["analyze"], run):
        assert subprocess.check_output([sys.executable, "-c", blocked, *args], text=True) == report


def test_a_closed_pipe_gets_one_line(cache):
    command = [sys.executable, sc.__file__, "analyze", cache("1:12")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        [message] = process.stderr.read().splitlines()
    assert "pipe closed" in message and process.returncode == 141


def test_one_of_anything_is_singular(cli, cache):
    file = cache("1:1")
    assert "1 problem, 1 sample each. Of 1 sample," in cli("analyze", file).out


def test_many_cut_off_samples_open_the_report(cli, cache):
    _, opening, *_ = cli("analyze", cache("1:1/")).out.split("\n\n")
    assert opening.startswith("These figures measure the token limit")


@pytest.mark.parametrize(
    "timings, multiple",
    [
        ({"step": [1, 0.7]}, None),
        ({"step": [0.5, 0.75], "noise": 0.6}, None),
        ({"step": [1, 0.9], "noise": 0.12}, 8 / 6),
    ],
)
def test_noisy_timings_are_left_out_and_more_rows_are_never_quicker(cli, timings, multiple):
    line = {
        "plan": asdict(sc.Plan(2, 1)),
        "timings": {"device": "chip", "prefill": 0, "rows": [1, 2]} | timings,
    }
    Path("cache.jsonl").write_text((DATA / "format-1.jsonl").read_text() + json.dumps(line))
    assert cli("analyze", "cache.jsonl", "--json").json["cost"]["2"]["wait_multiple"] == multiple


def test_timing_sees_through_bursts_of_other_work_or_gives_up(tiny, monkeypatch, capsys):
    batched, chance = decoder(tiny()), random.Random(0)

    def timed(slowdown):
        def clock(work, most):
            rows = len(work.__self__.rows) if most > 1 else 0
            return (10 + rows) * slowdown()

        monkeypatch.setattr(sc, "seconds_for", clock)
        return sc.time_question(batched, 8)

    assert timed(lambda: chance.choice([1, 1, 3])).step == [11, 12, 14, 18]
    assert (
        timed(lambda: 50 ** chance.random()).noise > sc.MOST_NOISE and "too busy" in capsys.readouterr().err
    )
