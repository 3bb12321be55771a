"""The batched decoder against mlx-lm's own generation, on tiny random models."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from decoding import REQUESTS, complete, decoder

import self_consistency as sc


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
    row = sc.Row(sc.Request(0, 0), None, [0], 70)
    outcomes = [batched.advance(row, token, -1) for token in batched.tokenizer.encode("a Q: 5\nQ:")]
    assert outcomes == [None] * 8 + [("a Q: 5", 9, -9, "stop")]


def test_a_notebook_may_generate_from_any_thread(tiny):
    def job():
        return complete(decoder(tiny(), max_tokens=5))

    with ThreadPoolExecutor(1) as pool:
        assert job() == pool.submit(job).result()


def test_exit_in_the_middle_of_a_step_is_clean():
    program = """
import self_consistency as sc
sc.import_mlx()
product = identity = sc.mx.eye(1000)
for _ in range(40):
    product = product @ identity
sc.mx.async_eval(product)
"""
    for _ in range(3):
        assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def test_model_faults_get_a_message_and_leave_no_file(cli, tiny):
    run = ["run", "--limit", 1, "--out", "cache.jsonl", "--model"]
    assert "context of 2048" in cli(*run, tiny(), "--max-tokens", 2000).error
    assert "cannot load the model ./no/such/model" in cli(*run, "./no/such/model").error
    assert "cannot batch" in cli(*run, tiny("unbatchable")).error
    assert not Path("cache.jsonl").exists()
    assert "NaN" in cli(*run, tiny("nan")).error
    assert not sc.load("cache.jsonl").completions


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
