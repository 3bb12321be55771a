"""The batch stays within memory, and that changes no sample."""

import gc
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from decoding import REQUESTS, assert_matches_mlx_lm, assert_same_samples, complete, decoder

import self_consistency as sc


def test_the_batch_fits_the_memory_that_is_there(tiny, branches, monkeypatch):
    def batch_size(spare_bytes, max_tokens=1000):
        monkeypatch.setattr(sc.mx, "device_info", dict)
        monkeypatch.setattr(sc, "memory_limit", lambda: sc.WORKSPACE + spare_bytes)
        return decoder(tiny(), batch_size=None, max_tokens=max_tokens).batch_size

    row = 2 * 2 * 2 * 8 * 4 * sc.USUAL_LENGTH  # keys and values, layers, heads, head size, bytes, tokens
    assert [batch_size(rows * row) for rows in (15, 60, 100, 500)] == [9, 32, 64, 128]
    assert [batch_size(rows * row) for rows in (1500, 9000)] == (
        [224, 256] if branches == "gpu" else [128] * 2
    )
    assert batch_size(100 * row, max_tokens=2000) == 64  # a generous limit costs no rows
    with pytest.raises(sc.UserError, match="too little memory"):
        batch_size(4 * row)


@pytest.mark.parametrize("branches", ["gpu"], indirect=True)
@pytest.mark.parametrize("gigabytes, rows", [(8, 64), (16, 128), (24, 192), (32, 256)])
def test_the_default_job_leaves_a_mac_room_for_other_programs(tiny, branches, monkeypatch, gigabytes, rows):
    """From the default model's shape alone: MLX is lazy, so no weight is ever made."""
    import mlx.core as mx
    import mlx.nn as nn
    from mlx_lm.models import qwen2

    shape = qwen2.ModelArgs("qwen2", 1536, 28, 8960, 12, 1e-6, 151_936, 2)
    shaped = decoder(tiny(), max_tokens=1024)
    shaped.model, shaped.prompts = qwen2.Model(shape), [[0] * 200]
    shaped.model.set_dtype(mx.float16)
    nn.quantize(shaped.model, 64, 4)
    installed = gigabytes * 2**30
    mac = {"memory_size": installed, "max_recommended_working_set_size": installed * 2 // 3}
    monkeypatch.setattr(mx, "device_info", lambda: mac)
    shaped.size_batch(None)
    weights = sum(weight.nbytes for weight in sc.parameters_of(shaped.model))
    assert shaped.batch_size == rows
    assert weights + sc.WORKSPACE + shaped.memory.spare < installed - 5 * 2**30
    shaped.size_batch(128)  # whoever asks for more may have all that Metal offers
    assert shaped.first_size == 128


@pytest.mark.parametrize("rows", [128, 256])
def test_mlx_may_keep_the_buffers_of_a_whole_draw(tiny, monkeypatch, rows):
    """With the default model's vocabulary, by MLX's own count of a draw's peak."""
    import mlx.core as mx

    limits, vocabulary = [], 151_936
    monkeypatch.setitem(tiny_models.ARCHITECTURES, "wordy", {"model_type": "qwen2", "vocab_size": vocabulary})
    monkeypatch.setattr(sc, "memory_limit", lambda: 2**32)
    monkeypatch.setattr(mx, "set_cache_limit", limits.append)
    draw = decoder(tiny("wordy"), rows).draw
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    before, logits = mx.get_active_memory(), mx.contiguous(mx.zeros((rows, vocabulary), mx.float16))
    mx.eval(draw(logits, [np.random.default_rng(0)] * rows))
    assert 6 * rows * vocabulary < mx.get_peak_memory() - before < limits[0]


@pytest.mark.parametrize("share", [0.5, 0.95])
def test_a_cpu_drops_spare_buffers_only_when_they_leave_no_room(tiny, branches, share):
    import mlx.core as mx

    batched = decoder(tiny(), max_tokens=3)
    mx.clear_cache()
    stale = int(share * batched.spare_buffers)
    mx.eval(mx.contiguous(mx.zeros(stale, mx.uint8)))
    mx.synchronize()
    assert mx.get_cache_memory() >= stale
    complete(batched)
    assert (mx.get_cache_memory() < stale) == (branches == "cpu" and share > 0.9)


def test_only_the_weights_are_wired(tiny, branches, monkeypatch):
    limits = []
    monkeypatch.setattr(sc.mx, "set_wired_limit", limits.append)
    complete(decoder(tiny(), max_tokens=3))
    saved = Path(tiny(), "model.safetensors").read_bytes()
    assert limits == [len(saved) - 8 - int.from_bytes(saved[:8], "little")]  # the file, less its header


@pytest.mark.parametrize(
    "name", ["plain", "4-bit-float16", "4-bit-bfloat16", "sliding", "hybrid", "recurrent", "reads_values"]
)
def test_rows_paused_at_any_moment_go_on_where_they_were(tiny, branches, monkeypatch, name):
    batched = decoder(tiny(name), 16, temperature=5, top_p=1, max_tokens=30)
    expected, random, ticks, paused = complete(batched), np.random.default_rng(0), [], []

    def crowded(scheduler):
        paused.extend(len(row.tokens) for row in scheduler.paused)
        return len(scheduler.batch.rows) > 1 and random.random() < 0.2

    monkeypatch.setattr(sc.Scheduler, "crowded", crowded)
    completions = list(batched.generate(deque(REQUESTS), ticks.append))
    assert max(paused) > 1 and len(completions) == len(REQUESTS)
    assert sum(ticks) == sum(completion.tokens for _, completion in completions)  # none drawn twice
    assert_same_samples(dict(completions), expected, tiny(name))
    assert_matches_mlx_lm(batched, dict(completions))


@pytest.mark.parametrize("name", ["plain", "4-bit-bfloat16", "fused-float16", "own_attention"])
@pytest.mark.parametrize("samples", [1, 4])
def test_long_rows_stay_within_memory(tiny, branches, name, samples):
    """By MLX's own count of the bytes in use. Unchecked, these rows would take over 2,560 tokens."""
    import mlx.core as mx

    batched, used = decoder(tiny(name), prompts=["one"] * 8, max_tokens=270), []
    batched.tokenizer.eos_token_ids.clear()
    batched.trusted_length = 270
    spare = batched.memory.per_token * 2200
    batched.memory = batched.memory._replace(spare=spare)

    def tick(_):
        mx.synchronize()
        used.append(mx.get_active_memory())

    requests = [sc.Request(*divmod(index, samples)) for index in range(8)]
    gc.collect()
    before = mx.get_active_memory()
    completions = dict(batched.generate(deque(requests), tick))
    assert [completion.tokens for completion in completions.values()] == [270] * 8
    pages = 64 * 2**14  # Metal rounds each buffer up to 16 KB, and a step holds fewer than 64 of them
    masks = 2 * 4 * 2200  # two steps' worth, a byte for each head and token; `WORKSPACE` covers them
    assert spare / 2 < max(used) - before < spare + masks + pages * mx.metal.is_available()


def test_the_reserve_for_growth_is_mlx_lms_own_step():
    from mlx_lm.models.cache import BatchKVCache, BatchRotatingKVCache

    assert BatchKVCache.step == BatchRotatingKVCache.step == sc.MLX_LM_GROWTH
