"""Figures."""

import sys
from pathlib import Path

import pytest
from samples import EVERY_OUTCOME, path

import self_consistency as sc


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
    assert ".png" in cli(*run_args, "--plot", "a.txt").error
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in cli(*run_args, "--plot", "a.png").error
    assert not server.requests


def test_equal_curves_all_show_with_their_names_and_intervals(pool):
    files = [pool("1:112", "1:222", name=f"{name}.jsonl") for name in "abc"]
    figure = sc.plot(sc.compare(files[0], files[1:]))
    [axes] = figure.axes
    curves = [line for line in axes.lines if line.get_label() in "abc"]
    assert [line.get_ydata()[-1] for line in curves] == [0.5] * 3
    assert len({line.get_marker() for line in curves}) == len({line.get_xdata()[-1] for line in curves}) == 3
    assert [text.get_text() for text in figure.legends[0].texts] == ["a", "b", "c"] and len(
        axes.collections
    ) == 6


@pytest.mark.parametrize("tokens, panels", [(11, 1), (30, 2)])
def test_tokens_get_a_panel_only_where_they_say_something_new(jsonl, tokens, panels):
    files = [
        jsonl([{"question": "q", "answer": 1, "completions": [path("1", length)] * 3}], f"{length}.jsonl")
        for length in (10, tokens)
    ]
    assert len(sc.plot(sc.compare(*files)).axes) == panels


def test_pass_at_n_leaves_the_votes_scale_alone(pool):
    votes, best = sc.plot(sc.analyze(pool(*["2:22221"] * 90, *["1:11111"] * 10))).axes
    assert votes.get_ylim()[1] < 0.5 and best.get_ylim()[1] >= 1
