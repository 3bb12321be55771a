"""The batched decoder against mlx-lm's own generation, on tiny random models."""

from collections import deque
from pathlib import Path

import numpy as np
import pytest

import self_consistency as sc

PROMPTS = ["one 1", "one 22 tenses in a season 3456", "one", "one 987 stones"]
REQUESTS = [sc.Request(problem, sample) for problem in range(4) for sample in (None, 0, 1, 2, 3)]


def decoder(folder, batch_size=8, prompts=PROMPTS, **settings):
    settings = sc.Settings(folder, **{"max_tokens": 70, **settings})
    return sc.Decoder(settings, sc.Runtime(batch_size), prompts)


def complete(decoder, requests=REQUESTS):
    return dict(decoder.generate(deque(requests), lambda tokens: None))


def texts(completions):
    return {request: completion.text for request, completion in completions.items()}


@pytest.mark.parametrize(
    "name, on_cpu, use_cohorts",
    [
        ("plain", True, True),
        ("plain", False, True),  # what a GPU runs: fused attention, and the draw in MLX
        ("quantized", True, True),
        ("sliding", True, True),
        ("sliding", False, True),
        ("hybrid", True, True),
        ("recurrent", True, True),
        ("own_attention", True, False),
        ("reads_values", True, False),
    ],
)
def test_rows_that_join_and_leave_match_mlx_lm(tiny, name, on_cpu, use_cohorts):
    import mlx.core as mx
    from mlx_lm.generate import generate_step

    batched = decoder(tiny(name), temperature=5, top_p=1)
    batched.on_cpu = on_cpu
    completions = complete(batched)
    assert batched.use_cohorts == use_cohorts and set(completions) == set(REQUESTS)
    assert len({completion.tokens for completion in completions.values()}) >= 3
    for (problem, sample), (text, count, logprob, finish) in completions.items():
        tokens = batched.tokenizer.encode(text + "</s>" * (finish == "stop"))
        forced = iter([*tokens, 0])  # mlx-lm draws one token ahead
        sampler = None if sample is None else lambda _, forced=forced: mx.array([next(forced)])
        prompt = mx.array(batched.prompts[problem])
        steps = list(generate_step(prompt, batched.model, max_tokens=count, sampler=sampler))
        assert [token for token, _ in steps] == tokens
        assert sum(logprobs[token].item() for token, logprobs in steps) == pytest.approx(logprob, abs=2e-3)


def test_the_cpu_activation_equals_mlx_lms():
    import mlx.core as mx
    from mlx_lm.models.activations import swiglu

    gate = mx.linspace(-200, 200, 4001)
    assert np.allclose(sc.swiglu(gate, gate + 1), swiglu(gate, gate + 1), rtol=1e-5, atol=1e-6)


def test_a_sample_depends_only_on_its_seed_problem_and_number(tiny):
    together = texts(complete(decoder(tiny())))
    assert len({together[0, sample] for sample in range(4)}) == 4
    assert texts(complete(decoder(tiny(), batch_size=1), REQUESTS[::-3])).items() <= together.items()
    assert texts(complete(decoder(tiny(), seed=1)))[0, 0] != together[0, 0]


def test_it_pays_for_each_prompt_once_and_not_for_finished_rows(tiny):
    batched, shapes = decoder(tiny()), []
    model = batched.model

    def counting(tokens, cache):
        shapes.append(tokens.shape)
        return model(tokens, cache=cache)

    counting.layers, batched.model = model.layers, counting
    generated = sum(completion.tokens for completion in complete(batched).values())
    opening = len("in: one ")
    prefilled = opening + sum(len(prompt) - 1 - opening for prompt in batched.prompts)
    spare = sum(rows * length for rows, length in shapes) - prefilled - generated
    assert 0 <= spare <= len(REQUESTS)  # running ahead costs a row one step at most
    assert max(rows for rows, _ in shapes) == 8


def test_raw_generation_stops_at_a_new_question(tiny):
    batched = decoder(tiny(), raw=True)
    row = sc.Row(sc.Request(0, 0), None, 0, 70)
    outcomes = [batched.advance(row, token, -1) for token in batched.tokenizer.encode("a Q: 5\nQ:")]
    assert outcomes == [None] * 8 + [("a Q: 5", 9, -9, "stop")]


def test_the_batch_fits_the_memory_that_is_there(tiny, monkeypatch):
    def batch_size(spare_bytes, max_tokens=1000):
        monkeypatch.setattr(sc, "memory_budget", lambda: sc.WORKSPACE + spare_bytes)
        return decoder(tiny(), batch_size=None, max_tokens=max_tokens).batch_size

    row = 2 * 2 * 2 * 8 * 4 * sc.USUAL_LENGTH  # keys and values, layers, heads, head size, bytes, tokens
    assert [batch_size(rows * row) for rows in (14, 60, 100, 1000)] == [10, 32, 64, 128]
    assert batch_size(100 * row, max_tokens=2000) == 64  # a generous limit costs no rows
    with pytest.raises(sc.UserError, match="too little memory"):
        batch_size(4 * row)


@pytest.mark.parametrize("name", ["plain", "sliding", "hybrid", "recurrent", "reads_values"])
@pytest.mark.parametrize("on_cpu", [True, False])
def test_rows_paused_at_any_moment_go_on_where_they_were(tiny, name, on_cpu):
    batched = decoder(tiny(name), 16, temperature=5, top_p=1, max_tokens=30)
    batched.on_cpu = on_cpu
    expected, random, ticks, paused = complete(batched), np.random.default_rng(0), [], []
    batched.crowded = lambda: len(batched.rows) > 1 and random.random() < 0.2

    def tick(tokens):
        ticks.append(tokens)
        paused.extend(len(row.tokens) for row in batched.paused)

    completions = list(batched.generate(deque(REQUESTS), tick))
    assert max(paused) > 1 and len(completions) == len(REQUESTS)
    assert sum(ticks) == sum(completion.tokens for completion in expected.values())  # none drawn twice
    for request, completion in completions:
        assert completion == pytest.approx(expected[request], abs=2e-3)


@pytest.mark.parametrize("name", ["plain", "own_attention"])
def test_long_rows_stay_within_memory(tiny, name):
    batched, held = decoder(tiny(name), max_tokens=270), []
    batched.tokenizer.eos_token_ids.clear()
    batched.spare = batched.token_bytes * 2200

    def tick(_):
        held.append(sum(layer.nbytes for layer in batched.caches))

    completions = dict(batched.generate(deque(REQUESTS[:8]), tick))
    assert [completion.tokens for completion in completions.values()] == [270] * 8
    assert len(held) > 2 * 270 - 256 and batched.spare / 2 < max(held) < batched.spare


def test_the_default_job_fits_an_8_gb_mac(tiny, monkeypatch):
    """From the default model's shape alone: MLX is lazy, so no weight is ever made."""
    import mlx.core as mx
    import mlx.nn as nn
    from mlx_lm.models import qwen2

    shape = qwen2.ModelArgs("qwen2", 1536, 28, 8960, 12, 1e-6, 151_936, 2)
    shaped = decoder(tiny(), max_tokens=1024)
    shaped.model, shaped.prompts = qwen2.Model(shape), [[0] * 200]
    shaped.model.set_dtype(mx.float16)
    nn.quantize(shaped.model, 64, 4)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2**33 * 2 // 3})
    shaped.on_cpu = False
    shaped.plan_memory(None)
    assert shaped.batch_size == 128


def test_model_faults_get_a_message_and_leave_no_file(cli, tiny):
    run = ["run", "--limit", 1, "--out", "cache.jsonl", "--model"]
    assert "context of 2048" in cli(*run, tiny(), "--max-tokens", 2000).error
    assert "cannot load the model ./no/such/model" in cli(*run, "./no/such/model").error
    assert "cannot batch" in cli(*run, tiny("unbatchable")).error
    assert not Path("cache.jsonl").exists()
    assert "NaN" in cli(*run, tiny("nan")).error
    assert not sc.load("cache.jsonl").completions


def test_a_failed_allocation_gets_a_message(cli, tiny, monkeypatch):
    def fail(*_):
        raise RuntimeError("[metal::malloc] Resource limit (499000) exceeded.")

    monkeypatch.setattr(sc.Decoder, "prefill", fail)
    assert "smaller --batch-size" in cli("run", "--model", tiny()).error


def test_resuming_and_growing_give_the_samples_of_one_run(cli, tiny):
    run = ["run", "--model", tiny(), "--max-tokens", 12, "--out"]
    cli(*run, "whole.jsonl", "--limit", 3, "--samples", 5)
    for limit, samples in ((1, 2), (3, 2), (3, 5)):
        cli(*run, "grown.jsonl", "--limit", limit, "--samples", samples)
    whole = texts(sc.load("whole.jsonl").completions)
    assert len(whole) == 18 and texts(sc.load("grown.jsonl").completions) == whole


def test_early_stopping_draws_the_same_samples_as_a_full_run(cli, tiny):
    run = ["run", "--model", tiny(), "--max-tokens", 40, "--limit", 4, "--samples", 12, "--batch-size", 6]
    cli(*run, "--out", "whole.jsonl")
    cli(*run, "--out", "early.jsonl", "--early-stop", 0.8)
    early, whole = (texts(sc.load(name).completions) for name in ("early.jsonl", "whole.jsonl"))
    assert 12 < len(early) < len(whole) and early.items() < whole.items()


def test_a_real_model(cli, jsonl):
    from mlx_lm import generate

    data = jsonl([{"question": "What is 2 + 3?", "answer": 5}, {"question": "What is 10 - 4?", "answer": 6}])
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = cli("run", "--model", model, "--data", data, "--samples", 3, "--max-tokens", 24, "--json").json
    assert (result["problems"], result["cost"]["total"]["completions"]) == (2, 8)
    completions = sc.load(result["file"]).completions
    peer, tokenizer, _ = sc.load_model(model)
    prompt = sc.resolve_prompt(sc.Settings(), "number").replace("{question}", "What is 10 - 4?")
    assert completions[1, None].text == generate(
        peer, tokenizer, sc.encode_prompt(tokenizer, prompt, False), max_tokens=24
    )
    assert all(-2 * c.tokens < c.logprob < 0 for c in completions.values())
