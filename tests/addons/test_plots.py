"""Figures."""

import sys
from pathlib import Path

import pytest
from samples import EVERY_OUTCOME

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
    assert ".png" in cli(*run_args, "--plot", "cache.jsonl").error
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in cli(*run_args, "--plot", "a.png").error
    assert not server.requests


def test_the_plot_has_every_runs_curve(pool):
    runs = [sc.load(pool(votes, name=f"{len(votes)}.jsonl")) for votes in ("1:2", "1:112", "2:11111")]
    for axes in sc.plot(sc.compare(runs[0], runs[1:])).axes:
        curves = [line.get_ydata()[-1] for line in axes.lines if line.get_marker() == "o"]
        assert curves == [0, 1, 1]
