"""What protects a run on hardware that we cannot try."""

import ctypes.util
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from decoding import assert_fault_is_avoided, complete, decoder, plant
from samples import SHIPPED

import self_consistency as sc


def test_a_model_that_magnifies_rounding_keeps_its_batch(model, monkeypatch, capsys):
    norm = sc.mx.fast.rms_norm

    def noisy(x, *args):
        return norm(x, *args) * (1 + 0.2 * sc.mx.random.normal(x.shape, x.dtype))

    sc.mx.random.seed(0)
    monkeypatch.setattr(sc.mx.fast, "rms_norm", noisy)
    assert decoder(model).batch_size == 8 and not capsys.readouterr().err


def reversed_rows(monkeypatch):
    plant(monkeypatch, sc.mx.fast, "rms_norm", lambda norm, x, *args: norm(x, *args)[::-1])


def keep_gives_other_rows_inputs(monkeypatch):
    def faulty(keep, batch, indices):
        inputs = batch.inputs[: len(indices)]
        keep(batch, indices)
        batch.inputs = inputs

    plant(monkeypatch, sc.Batch, "keep", faulty)


def past_16_rows(monkeypatch):
    def faulty(forward, batch):
        logits = forward(batch)
        return sc.mx.concatenate([logits[:16], -logits[16:]])

    plant(monkeypatch, sc.Batch, "forward", faulty)


def past_32_tokens(monkeypatch):
    def faulty(forward, batch):
        signs = [[-1 if row.steps > 32 and len(batch.rows) > 1 else 1] for row in batch.rows]
        return forward(batch) * sc.mx.array(signs)

    plant(monkeypatch, sc.Batch, "forward", faulty)


@pytest.mark.parametrize("branches", ["gpu"], indirect=True)
@pytest.mark.parametrize("fault", [reversed_rows, keep_gives_other_rows_inputs, past_16_rows, past_32_tokens])
def test_a_fault_in_every_batch_leaves_one_row_at_a_time(model, monkeypatch, capsys, fault):
    fault(monkeypatch)
    max_tokens = 48 if fault is past_32_tokens else 12
    assert_fault_is_avoided(model, capsys, "one completion at a time", batch_size=20, max_tokens=max_tokens)


def test_a_fault_in_the_shared_opening_stops_the_run(cli, model, monkeypatch):
    def faulty(start, scheduler, decoder):
        start(scheduler, decoder)
        scheduler.opened = scheduler.batch.prefill(scheduler.opening[:-1])

    plant(monkeypatch, sc.Scheduler, "__init__", faulty)
    assert "does not match plain mlx-lm" in cli("run", "--model", model, "--limit", 2, "--out", "c").error
    assert not Path("c").exists()


def test_the_check_reads_under_a_hundredth_of_the_default_jobs_tokens(tiny, monkeypatch):
    """The shipped run's lengths, with no model in the steps."""
    shipped, read = sc.load(SHIPPED).completions, []
    plant(
        monkeypatch,
        sc,
        "rows_agree",
        lambda _, plain, rows: read.extend(len(r.prompt + r.tokens) for r in rows) or True,
    )
    batched = decoder(tiny(), 128, prompts=["o" * 120] * 150)
    batched.limits = {request: completion.tokens for request, completion in shipped.items()}
    batched.tokenizer.eos_token_ids.clear()
    monkeypatch.setattr(sc.Batch, "prefill", lambda *_: [])
    monkeypatch.setattr(sc.Batch, "forward", lambda batch: None)
    batched.draw = lambda logits, streams: sc.mx.zeros((2, len(streams)))
    assert len(complete(batched, sorted(shipped, key=lambda request: request.problem))) == len(shipped)
    assert sum(read) < 0.008 * sum(batched.limits.values())


@pytest.mark.parametrize(
    "message",
    [
        "[metal::malloc] Resource limit (499000) exceeded.",
        "[METAL] Command buffer execution failed: Impacting Interactivity",
    ],
)
def test_a_metal_error_says_how_to_resume(cli, tiny, monkeypatch, message):
    run = ["run", "--model", tiny(), "--limit", 10, "--samples", 3, "--max-tokens", 4, "--batch-size", 2]
    advance = sc.Decoder.advance

    def fail(decoder, row, *draw):
        if row.request.problem == 9:
            raise RuntimeError(message)
        return advance(decoder, row, *draw)

    with monkeypatch.context() as patch:
        patch.setattr(sc.Decoder, "advance", fail)
        error = cli(*run, "--out", "cache.jsonl").error
    assert message in error and "same command" in error and sc.load("cache.jsonl").completions
    assert cli(*run, "--out", "cache.jsonl", "--json").json["problems"] == 10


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


def test_a_failed_download_gets_one_line_of_cause_and_a_small_run(cli, monkeypatch):
    def fail(*_, **__):
        raise OSError("403 Forbidden\nCannot access content\nat all")

    monkeypatch.setattr("mlx_lm.utils.load", fail)
    *_, cause, _, command = cli("run", "--limit", 1).error.splitlines()
    assert cause.endswith("4bit: 403 Forbidden") and command.endswith(sc.small_run())
