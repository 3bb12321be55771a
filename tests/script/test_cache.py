"""Resuming, and that nothing is lost, through the command line."""

import json
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import scripted
from samples import DATA

import self_consistency as sc

CACHE = Path("cache.jsonl")


def stored():
    return sc.load(CACHE).completions  # which refuses a completion that is there twice


def start(args, program=scripted.__file__, **options):
    command = [sys.executable, program, *map(str, args)]
    # A shell's background job inherits an ignored Ctrl-C.
    options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


def wait_for_lines(count, process):
    while not CACHE.exists() or CACHE.read_bytes().count(b"\n") < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def test_format_1_opens(cli):
    result = cli("analyze", DATA / "format-1.jsonl", "--json").json
    assert (result["per_problem"][0]["answers"], result["outcomes"]["rescued"]) == ([None, "5"], 1)
    assert result["cost"]["total"] == {"completions": 3, "tokens": 16, "seconds": 4}
    untimed = {"wait_seconds": None, "wait_multiple": None, "one_at_a_time_seconds": None}
    assert result["cost"]["1"] == {"completions": 1, "tokens": 6, "estimated_seconds": 1.5} | untimed


def test_only_what_is_missing_is_generated(cli, run_args, engine):
    first = cli(*run_args, "--json").json
    before = CACHE.read_bytes()
    assert cli(*run_args, "--json").json == first == cli("analyze", CACHE, *run_args[-4:], "--json").json
    smaller = cli(*run_args, "--samples", 2, "--limit", 1, "--json").json
    assert (smaller["problems"], smaller["pool"]) == (1, 2)
    assert CACHE.read_bytes() == before and len(engine.requests) == 15
    grown = cli(*run_args, "--samples", 6, "--limit", 4, "--json").json
    assert CACHE.read_bytes().startswith(before) and len(engine.requests) == len(stored()) == 28
    assert grown["cost"]["total"]["seconds"] > first["cost"]["total"]["seconds"] > 0


def test_a_sweep_never_collides(cli, engine):
    for flags in ([], ["--seed", 1], ["--top-k", 5], ["--raw"], ["--samples", 2]):
        cli("run", "--model", "scripted", "--limit", 1, "--samples", 1, *flags)
    assert len(list(Path("results").iterdir())) == 4


def test_another_experiment_is_refused_with_the_difference(cli, run_args, jsonl):
    cli(*run_args)
    before = CACHE.read_bytes()
    assert "--temperature: 0.7 in the cache, 1.0 now" in cli(*run_args, "--temperature", 1).error
    rows = [json.loads(line) for line in sc.BUNDLED_PROBLEMS.read_text().splitlines()]
    rows[2]["question"] = "Another?"
    assert "problem 2's question" in cli(*run_args, "--data", jsonl(rows)).error
    assert CACHE.read_bytes() == before


def test_any_prefix_resumes(cli, run_args, engine):
    cli(*run_args)
    expected = stored()
    lines = [json.dumps(json.loads(line), ensure_ascii=False) for line in CACHE.read_text().splitlines()]
    data = "\n".join(lines).encode() + b"\n"
    mid_character, header = data.index("考".encode()) + 1, data.index(b"\n")
    for cut in [
        0,
        1,
        40,
        header,
        mid_character,
        len(data) - 1,
        *random.Random(0).sample(range(len(data)), 20),
    ]:
        CACHE.write_bytes(data[:cut])
        engine.requests.clear()
        assert cli(*run_args).status == 0
        assert stored() == expected
        whole = [
            line for line in data[:cut].split(b"\n") if line.startswith(b'{"problem') and line.endswith(b"}")
        ]
        assert len(engine.requests) == 15 - len(whole)


@pytest.mark.parametrize("newline, encoding", [("\r\n", "utf-8-sig"), ("\r", "utf-8")])
def test_a_cache_saved_by_an_editor_resumes_whole(cli, run_args, engine, newline, encoding):
    cli(*run_args)
    CACHE.write_text(CACHE.read_text().rstrip(), encoding, newline=newline)
    cli(*run_args, "--samples", 5)
    assert len(stored()) == len(engine.requests) == 18


def test_an_unfinished_run_is_analysed_on_its_finished_problems(cli, run_args):
    cli(*run_args, "--batch-size", 1)
    CACHE.write_bytes(CACHE.read_bytes()[:-20])
    assert "only 2 finished problems of 3" in " ".join(cli("analyze", CACHE).out.split())


def test_an_unfinished_larger_pool_does_not_hide_the_finished_one(cli, run_args):
    cli(*run_args)
    cli(*run_args, "--samples", 6, "--limit", 1)
    result = cli("analyze", CACHE, "--json").json
    assert (result["problems"], result["pool"]) == (3, 4) and "--samples 6" in result["notes"][0]
    assert cli("analyze", CACHE, "--samples", 6, "--json").json["problems"] == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: lines[6][:30],
        lambda lines: lines[5],
        lambda lines: lines[6].replace(b'"text"', b'"txet"'),
        lambda lines: lines[6].replace(b'"problem": ', b'"problem": 9'),
        lambda lines: lines[6].replace(b"####", b"\xff"),
        lambda lines: b"\0" * 40,
    ],
)
def test_damage_is_reported_with_its_line_and_left_alone(cli, run_args, damage):
    cli(*run_args)
    lines = CACHE.read_bytes().split(b"\n")
    lines[6] = damage(lines)
    CACHE.write_bytes(damaged := b"\n".join(lines))
    assert "line 7" in cli(*run_args, "--samples", 5).error and "line 7" in cli("analyze", CACHE).error
    assert CACHE.read_bytes() == damaged


@pytest.mark.parametrize(
    "content, message",
    [
        ("my notes", "not a cache"),
        ("\n", "not a cache"),
        ('{"format": "self-consistency", "version": 1, "settings": {}}\n', "line 1: the cache's settings"),
        ('{"question": "q", "answer": 1, "completions": ["1"]}\n', "not a cache"),
        ('{"format": "self-consistency", "version": 2}\n{"torn', "upgrade"),
    ],
)
def test_other_files_are_never_changed(cli, run_args, content, message):
    CACHE.write_text(content)
    assert message in cli(*run_args).error
    assert CACHE.read_text() == content


def test_one_writer_at_a_time_while_readers_go_on(cli, run_args, engine):
    Path("hold").touch()
    with start([*run_args, "--batch-size", 1]) as process:
        wait_for_lines(11, process)
        second, analysis = cli(*run_args), cli("analyze", CACHE, "--json")
        Path("hold").unlink()
        process.communicate()
    assert "another run" in second.error and analysis.json["problems"] == 1
    assert process.returncode == 0 and len(stored()) == 15


def test_signals_at_random_points_lose_nothing(cli, tiny):
    args = ["run", "--model", tiny(), "--limit", 12, "--max-tokens", 30, "--batch-size", 4]
    chance, lines, kept = random.Random(0), 14, {}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with start([*args, "--out", CACHE], sc.__file__) as process:
            wait_for_lines(lines + chance.randrange(5, 30), process)
            process.send_signal(number)
            message = process.stderr.read()
        assert number == signal.SIGKILL or (process.returncode == 130 and "same command" in message)
        assert "Traceback" not in message and kept.items() < stored().items()
        lines, kept = CACHE.read_bytes().count(b"\n"), stored()
    cli(*args, "--out", CACHE)
    assert kept.items() < stored().items() and len(stored()) == 12 * 21


def test_a_full_disk_gives_an_error_and_a_file_that_resumes(cli, run_args):
    """A limit on file size fails a write part-way, as a full disk does."""
    with start(
        run_args, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500))
    ) as process:
        message = process.stderr.read()
    assert process.returncode == 1 and "cannot write cache.jsonl" in message and "Traceback" not in message
    kept = stored()
    assert kept and cli(*run_args).status == 0
    assert kept.items() < stored().items() and len(stored()) == 15


def test_spacing_and_key_order_do_not_matter(cli, engine):
    run = ["run", "--model", "scripted", "--limit", 2, "--json", "--samples"]
    file = Path(cli(*run, 2).json["file"])
    lines = [dict(reversed(json.loads(line).items())) for line in file.read_text().splitlines()]
    file.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    cli(*run, 2, "--seed", 1)
    assert cli(*run, 3).json["file"] == cli("analyze", "--json").json["file"] == str(file)
    assert len(engine.requests) == 6 + 6 + 2
