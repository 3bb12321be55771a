"""The batch stays within memory, and that changes no sample."""

import gc
from collections import deque

import numpy as np
import pytest
from decoding import REQUESTS, complete, decoder

import self_consistency as sc


def test_the_batch_fits_the_memory_that_is_there(tiny, monkeypatch):
    def batch_size(spare_bytes, max_tokens=1000):
        monkeypatch.setattr(sc, "memory_budget", lambda: sc.WORKSPACE + spare_bytes)
        return decoder(tiny(), batch_size=None, max_tokens=max_tokens).batch_size

    row = 2 * 2 * 2 * 8 * 4 * sc.USUAL_LENGTH  # keys and values, layers, heads, head size, bytes, tokens
    assert [batch_size(rows * row) for rows in (14, 60, 100, 1000)] == [10, 32, 64, 128]
    assert batch_size(100 * row, max_tokens=2000) == 64  # a generous limit costs no rows
    with pytest.raises(sc.UserError, match="too little memory"):
        batch_size(4 * row)


def test_the_default_job_fits_an_8_gb_mac(tiny, monkeypatch):
    """From the default model's shape alone: MLX is lazy, so no weight is ever made."""
    import mlx.core as mx
    import mlx.nn as nn
    from mlx_lm.models import qwen2

    shape = qwen2.ModelArgs("qwen2", 1536, 28, 8960, 12, 1e-6, 151_936, 2)
    shaped = decoder(tiny(), max_tokens=1024)
    shaped.model, shaped.prompts, shaped.on_cpu = qwen2.Model(shape), [[0] * 200], False
    shaped.model.set_dtype(mx.float16)
    nn.quantize(shaped.model, 64, 4)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2**33 * 2 // 3})
    shaped.size_batch(None)
    assert shaped.batch_size == 128


@pytest.mark.parametrize("name", ["plain", "sliding", "hybrid", "recurrent", "reads_values"])
@pytest.mark.parametrize("on_cpu", [True, False])
def test_rows_paused_at_any_moment_go_on_where_they_were(tiny, monkeypatch, name, on_cpu):
    batched = decoder(tiny(name), 16, temperature=5, top_p=1, max_tokens=30)
    batched.on_cpu = on_cpu
    expected, random, ticks, paused = complete(batched), np.random.default_rng(0), [], []

    def crowded(batch):
        paused.extend(len(row.tokens) for row in batch.paused)
        return len(batch.rows) > 1 and random.random() < 0.2

    monkeypatch.setattr(sc.Batch, "crowded", crowded)
    completions = list(batched.generate(deque(REQUESTS), ticks.append))
    assert max(paused) > 1 and len(completions) == len(REQUESTS)
    assert sum(ticks) == sum(completion.tokens for completion in expected.values())  # none drawn twice
    for request, completion in completions:
        assert completion == pytest.approx(expected[request], abs=2e-3)


@pytest.mark.parametrize("name", ["plain", "own_attention"])
@pytest.mark.parametrize("samples", [1, 4])
def test_long_rows_stay_within_memory(tiny, name, samples):
    """By MLX's own count of the bytes in use. Unchecked, these rows would take over 2,560 tokens."""
    import mlx.core as mx

    batched, used = decoder(tiny(name), prompts=["one"] * 8, max_tokens=270), []
    batched.tokenizer.eos_token_ids.clear()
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
    assert spare / 2 < max(used) - before < spare


def test_a_failed_allocation_gets_a_message(cli, tiny, monkeypatch):
    def fail(*_):
        raise RuntimeError("[metal::malloc] Resource limit (499000) exceeded.")

    monkeypatch.setattr(sc, "prefill", fail)
    assert "smaller --batch-size" in cli("run", "--model", tiny()).error


def test_the_reserve_for_growth_is_mlx_lms_own_step():
    from mlx_lm.models.cache import BatchKVCache, BatchRotatingKVCache

    assert BatchKVCache.step == BatchRotatingKVCache.step == sc.MLX_LM_GROWTH
