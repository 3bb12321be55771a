"""What protects a run on hardware that we cannot try."""

import ctypes.util
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from decoding import assert_matches_mlx_lm, complete, decoder, is_fast

import self_consistency as sc
from self_consistency_addons import waves


def scramble_grouped_queries(monkeypatch):
    fused = sc.mx.fast.scaled_dot_product_attention

    def faulty(queries, keys, values, **options):
        mixed = fused(queries, keys, values, **options)
        return mixed[:, ::-1] if queries.shape[1] == keys.shape[1] else mixed

    monkeypatch.setattr(sc.mx.fast, "scaled_dot_product_attention", faulty)


def ignore_the_mask(monkeypatch):
    monkeypatch.setattr(waves.WaveCache, "make_mask", lambda cache, *_, **__: [None] * len(cache.waves))


def give_nan(monkeypatch):
    new_wave = waves.new_wave
    monkeypatch.setattr(waves, "new_wave", lambda parts: new_wave([(k, v * float("nan")) for k, v in parts]))


@pytest.mark.parametrize("branches", ["gpu"], indirect=True)
@pytest.mark.parametrize("plant", [scramble_grouped_queries, ignore_the_mask, give_nan])
def test_a_fault_in_the_fast_path_is_caught_and_avoided(model, monkeypatch, capsys, plant):
    assert is_fast(decoder(model)) and not capsys.readouterr().err
    plant(monkeypatch)
    batched = decoder(model, temperature=5, max_tokens=20)
    assert "uses mlx-lm's caches" in capsys.readouterr().err and batched.batch_size == 8
    assert_matches_mlx_lm(batched, complete(batched))


def test_a_model_that_magnifies_rounding_keeps_the_fast_path(model, monkeypatch, capsys):
    norm = sc.mx.fast.rms_norm

    def noisy(x, *args):
        return norm(x, *args) * (1 + 0.2 * sc.mx.random.normal(x.shape, x.dtype))

    sc.mx.random.seed(0)
    monkeypatch.setattr(sc.mx.fast, "rms_norm", noisy)
    assert is_fast(decoder(model)) and not capsys.readouterr().err


def test_a_fault_in_every_batch_leaves_one_row_at_a_time(model, monkeypatch, capsys):
    norm = sc.mx.fast.rms_norm
    monkeypatch.setattr(sc.mx.fast, "rms_norm", lambda x, *args: norm(x, *args)[::-1])
    batched = decoder(model, temperature=5, max_tokens=10)
    assert "one completion at a time" in capsys.readouterr().err
    assert_matches_mlx_lm(batched, complete(batched))


@pytest.mark.parametrize(
    "message",
    [
        "[metal::malloc] Resource limit (499000) exceeded.",
        "[METAL] Command buffer execution failed: Impacting Interactivity",
    ],
)
def test_a_metal_error_says_how_to_resume(cli, tiny, monkeypatch, message):
    run = ["run", "--model", tiny(), "--limit", 2, "--samples", 3, "--max-tokens", 4, "--batch-size", 2]
    advance = sc.Decoder.advance

    def fail(decoder, row, *draw):
        if row.request.problem:
            raise RuntimeError(message)
        return advance(decoder, row, *draw)

    with monkeypatch.context() as patch:
        patch.setattr(sc.Decoder, "advance", fail)
        error = cli(*run, "--out", "cache.jsonl").error
    assert message in error and "same command" in error and sc.load("cache.jsonl").completions
    assert cli(*run, "--out", "cache.jsonl", "--json").json["problems"] == 2


def test_a_mac_is_kept_awake_only_while_it_samples(cli, run_args, server, monkeypatch):
    fake, log = Path("caffeinate").resolve(), Path("caffeinate.log")
    fake.write_text(f'#!/bin/sh\necho "$$ $*" > started\nmv started {log}\nexec sleep 600\n')
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{fake.parent}:{os.environ['PATH']}")
    respond = server.respond

    def once_awake(body):
        for _ in range(1000):
            time.sleep(0 if log.exists() else 0.01)
        return respond(body)

    server.respond = once_awake
    assert cli(*run_args).status == 0
    process, *flags = log.read_text().split()
    assert flags == ["-i", "-w", str(os.getpid())]
    with pytest.raises(ProcessLookupError):
        os.kill(int(process), 0)


def test_without_mlx_a_server_works_and_a_local_run_says_why_not(run_args):
    blocked = "import sys; sys.modules.update(mlx=None, mlx_lm=None)\n"
    command = [sys.executable, "-c", blocked + "import self_consistency as sc; sys.exit(sc.main())"]
    assert "maj@4" in subprocess.check_output([*command, *run_args], text=True)
    error = subprocess.run([*command, "run"], capture_output=True, text=True).stderr
    assert "Apple Silicon" in error and "--base-url" in error and "Traceback" not in error


@pytest.mark.skipif(sys.platform != "linux" or not ctypes.util.find_library("openblas"), reason="no OpenBLAS")
@pytest.mark.parametrize(
    "first, warned", [("pass", False), ("import mlx.core", True), ("sc.import_mlx(); import mlx.core", False)]
)
def test_a_program_that_imported_mlx_too_early_for_openblas_is_told(first, warned):
    program = f"import self_consistency as sc; {first}; sc.import_mlx()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ("too early" in done.stderr) == warned
