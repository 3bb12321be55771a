"""What protects a run on hardware that we cannot try."""

import ctypes.util
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from decoding import assert_matches_mlx_lm, complete, decoder

import self_consistency as sc


def test_a_model_that_magnifies_rounding_keeps_its_batch(model, monkeypatch, capsys):
    norm = sc.mx.fast.rms_norm

    def noisy(x, *args):
        return norm(x, *args) * (1 + 0.2 * sc.mx.random.normal(x.shape, x.dtype))

    sc.mx.random.seed(0)
    monkeypatch.setattr(sc.mx.fast, "rms_norm", noisy)
    assert decoder(model).batch_size == 8 and not capsys.readouterr().err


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


def test_a_mac_is_kept_awake_only_while_it_samples(cli, run_args, engine, monkeypatch):
    fake, log = Path("caffeinate").resolve(), Path("caffeinate.log")
    fake.write_text(f'#!/bin/sh\necho "$$ $*" > started\nmv started {log}\nexec sleep 600\n')
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{fake.parent}:{os.environ['PATH']}")
    generate = engine.generate

    def once_awake(*args):
        for _ in range(1000):
            time.sleep(0 if log.exists() else 0.01)
        return generate(*args)

    monkeypatch.setattr(engine, "generate", once_awake)
    assert cli(*run_args).status == 0
    process, *flags = log.read_text().split()
    assert flags == ["-i", "-w", str(os.getpid())]
    with pytest.raises(ProcessLookupError):
        os.kill(int(process), 0)


@pytest.mark.skipif(sys.platform != "linux" or not ctypes.util.find_library("openblas"), reason="no OpenBLAS")
@pytest.mark.parametrize(
    "first, warned", [("pass", False), ("import mlx.core", True), ("sc.import_mlx(); import mlx.core", False)]
)
def test_a_program_that_imported_mlx_too_early_for_openblas_is_told(first, warned):
    program = f"import self_consistency as sc; {first}; sc.import_mlx()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ("too early" in done.stderr) == warned
