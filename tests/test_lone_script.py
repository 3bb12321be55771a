"""The script, copied with its data and nothing else."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from samples import DATA, SHIPPED

import self_consistency as sc

ROOT = Path(__file__).parents[1]
ADDED = {"weighting": None, "early_stop": None, "stopping": None, "agreement": None}


@pytest.fixture
def lone():
    """The installed add-ons can be imported here too, and must not be."""
    Path("lone").mkdir()
    for name in ("self_consistency.py", "gsm8k_subset.jsonl"):
        shutil.copy(ROOT / name, "lone")
    command = [sys.executable, "lone/self_consistency.py"]
    return lambda *args: subprocess.run([*command, *map(str, args)], capture_output=True, text=True)


def test_it_gives_a_checkouts_samples_and_resumes_its_cache(cli, lone, tiny):
    run = ["run", "--model", tiny(), "--limit", 3, "--max-tokens", 20, "--out"]
    cli(*run, "checkout.jsonl", "--samples", 5)
    cli(*run, "lone.jsonl", "--samples", 1)
    report = lone(*run, "lone.jsonl", "--samples", 5).stdout
    assert (
        all(part in report for part in ("maj@5", "95% interval", "## Cost", "Rescued"))
        and "Weighting" not in report
    )
    first, second = (sc.load(name).completions for name in ("checkout.jsonl", "lone.jsonl"))
    assert {request: c.text for request, c in first.items()} == {
        request: c.text for request, c in second.items()
    }


def test_it_gives_a_checkouts_figures(cli, lone):
    assert (
        json.loads(lone("analyze", SHIPPED, "--json").stdout)
        == cli("analyze", SHIPPED, "--json").json | ADDED
    )


@pytest.mark.parametrize(
    "args",
    [
        ["ask", "Why?"],
        ["compare", SHIPPED, SHIPPED],
        ["analyze", SHIPPED, "--plot", "a.png"],
        ["analyze", DATA / "lm-eval-samples.jsonl"],
        ["run", "--early-stop", 0.9],
        ["run", "--base-url", "http://127.0.0.1:1/v1"],
        ["run", "--answer-type", "text"],
        ["run", "--data", DATA / "lm-eval-samples.jsonl"],
    ],
)
def test_it_names_the_folder_for_an_addons_feature(lone, args):
    done = lone(*args)
    [message] = [line for line in done.stderr.splitlines() if not line.startswith("Cache: ")]
    assert "self_consistency_addons/" in message and done.returncode == 1 and not done.stdout


@pytest.mark.parametrize(
    "old, new",
    [
        ('"number"', '"choice"'),
        ('"early_stop": null', '"early_stop": 0.9'),
        ('"base_url": null', '"base_url": "http://127.0.0.1:1"'),
        ('"answer": "5"', '"answer": null'),
    ],
)
def test_it_never_misreads_a_cache_that_needs_an_addon(lone, old, new):
    Path("cache.jsonl").write_text((DATA / "format-1.jsonl").read_text().replace(old, new))
    done = lone("analyze", "cache.jsonl")
    [message] = done.stderr.splitlines()
    assert "self_consistency_addons/" in message and not done.stdout


def test_both_readers_agree_on_the_bundled_problems():
    assert sc.load_problems(sc.BUNDLED_PROBLEMS) == sc.ADDONS.load_problems(sc.BUNDLED_PROBLEMS, sc.Layout())


def test_an_addon_may_be_imported_first():
    program = "import self_consistency_addons.server, self_consistency as sc; print(len(sc.ADDONS.commands))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "3\n"
