"""Attention in waves, against plain mlx-lm."""

import pytest
import test_decoder
import test_memory
import test_model_options
from decoding import REQUESTS, assert_matches_mlx_lm, complete, decoder, is_fast

import self_consistency as sc
from self_consistency_addons import waves

# The script's own tests of its decoder, here with waves.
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


@pytest.mark.parametrize(
    "name", ["large_groups", "sliding", "hybrid", "recurrent", "own_attention", "reads_values"]
)
def test_other_architectures_match_mlx_lm(tiny, branches, name):
    batched = decoder(tiny(name), temperature=5, top_p=1)
    assert is_fast(batched) == (name != "own_attention")
    assert batched.batch_size == 8
    assert_matches_mlx_lm(batched, complete(batched))


def test_mlx_lm_is_left_as_it_was(model):
    from mlx_lm.models import qwen2

    before = dict(vars(qwen2))
    batched = decoder(model, max_tokens=3)
    complete(batched)
    assert is_fast(batched) and vars(qwen2) == before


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
