"""Attention in waves, against plain mlx-lm."""

import math
from collections import deque

import numpy as np
import pytest
import test_decoder
import test_memory
import test_model_options
from decoding import (
    REQUESTS,
    assert_fault_is_avoided,
    assert_matches_mlx_lm,
    complete,
    decoder,
    is_fast,
    plant,
)

import self_consistency as sc
from self_consistency_addons import fast_batch, waves

# The script's own tests of its decoder, here with waves.
test_architectures = test_decoder.test_other_architectures_match_mlx_lm
test_samples = test_decoder.test_a_sample_depends_only_on_its_seed_problem_and_number
test_queueing = test_decoder.test_each_step_is_queued_before_the_last_is_read
test_threads = test_decoder.test_a_notebook_may_generate_from_any_thread
test_a_real_model = test_decoder.test_a_real_model
test_pausing = test_memory.test_rows_paused_at_any_moment_go_on_where_they_were
test_memory_bound = test_memory.test_long_rows_stay_within_memory
test_adapters = test_model_options.test_an_adapter_gives_what_mlx_lm_gives_with_it


@pytest.mark.parametrize("batch_size, max_waves", [(8, 6), (8, 2), (40, 3)])
def test_rows_that_join_and_leave_match_mlx_lm(model, monkeypatch, batch_size, max_waves):
    monkeypatch.setattr(waves, "MAX_WAVES", max_waves)
    batched = decoder(model, batch_size, temperature=5, top_p=1)
    requests = REQUESTS + [sc.Request(index % 4, index) for index in range(4, batch_size)]
    completions = complete(batched, requests)
    assert is_fast(batched) and set(completions) == set(requests)
    assert len({completion.tokens for completion in completions.values()}) >= 3
    assert_matches_mlx_lm(batched, completions)


@pytest.mark.parametrize("name", ["fused-float16", "sliding", "hybrid", "own_attention"])
def test_waves_serve_any_model_that_leaves_attention_to_mlx_lm(tiny, branches, name):
    assert is_fast(decoder(tiny(name))) == (name != "own_attention")


def test_mlx_lm_is_left_as_it_was(model):
    from mlx_lm.models import qwen2

    before = dict(vars(qwen2))
    batched = decoder(model, max_tokens=3)
    complete(batched)
    assert is_fast(batched) and vars(qwen2) == before


def scrambled_heads(monkeypatch):
    def faulty(attend, queries, keys, *args, **options):
        mixed = attend(queries, keys, *args, **options)
        return mixed[:, ::-1] if isinstance(keys, list) else mixed

    plant(monkeypatch, waves, "attention", faulty)


def no_mask(monkeypatch):
    monkeypatch.setattr(waves.Mask, "for_heads", lambda mask, heads: None)


def mask_off_by_one(monkeypatch):
    plant(monkeypatch, waves, "Mask", lambda mask, visible: mask(visible | np.roll(visible, -1, axis=1)))


def position_off_by_one(monkeypatch):
    monkeypatch.setattr(waves.WaveCache, "offset", property(lambda cache: sc.mx.array(cache.lengths + 1)))


def nan(monkeypatch):
    plant(monkeypatch, waves, "new_wave", lambda new, parts: new([(k, v * math.nan) for k, v in parts]))


def filter_keeps_a_sibling(monkeypatch):
    def faulty(keep, cache, indices):
        keep(cache, [0 if index == 1 and 0 not in indices else index for index in indices])

    plant(monkeypatch, waves.WaveCache, "filter", faulty)


def broken_swiglu(monkeypatch):
    monkeypatch.setattr(fast_batch, "swiglu_on_cpu", lambda gate, x: gate * x / (1 + math.e**gate))


@pytest.mark.parametrize(
    "branches, fault",
    [
        ("gpu", fault)
        for fault in (
            scrambled_heads,
            no_mask,
            mask_off_by_one,
            position_off_by_one,
            nan,
            filter_keeps_a_sibling,
        )
    ]
    + [("cpu", filter_keeps_a_sibling), ("cpu", broken_swiglu)],
    indirect=["branches"],
)
def test_a_fault_in_the_fast_path_is_caught_and_avoided(model, monkeypatch, capsys, fault):
    fault(monkeypatch)
    assert_fault_is_avoided(model, capsys, "uses mlx-lm's caches", batch_size=16, max_tokens=8)


@pytest.mark.parametrize("branches", ["gpu"], indirect=True)
def test_a_gpu_gets_plain_queries_and_one_whole_mask_a_step(tiny, branches, monkeypatch):
    batched, calls = decoder(tiny("fused-float16"), 20, max_tokens=1), []

    def spy(attend, queries, keys, values, mask=None, **options):
        calls.append((queries.shape, keys.shape[2], mask))
        return attend(queries, keys, values, mask=mask, **options)

    monkeypatch.setattr(waves, "MAX_WAVES", 1)
    scheduler = sc.Scheduler(batched)
    scheduler.admit(deque(REQUESTS))
    plant(monkeypatch, sc.mx.fast, "scaled_dot_product_attention", spy)
    scheduler.batch.step()
    (shape, tokens, mask), (_, _, next_layers) = calls
    assert shape == (20, 12, 1, 64) and mask is next_layers and mask.shape == (20, 12, 1, tokens)
    assert np.asarray(mask).flags.c_contiguous
