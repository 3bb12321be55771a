"""The batched decoder against mlx-lm's own generation, on tiny random models."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from decoding import REQUESTS, assert_matches_mlx_lm, assert_same_samples, complete, decoder, plant
from tiny_models import CHARACTERS

import self_consistency as sc


def test_rows_that_join_and_leave_match_mlx_lm(model):
    batched = decoder(model, temperature=5, top_p=1)
    completions = complete(batched)
    assert batched.batch_size == 8 and set(completions) == set(REQUESTS)
    assert len({completion.tokens for completion in completions.values()}) >= 3
    assert_matches_mlx_lm(batched, completions)


@pytest.mark.parametrize(
    "name",
    ["fused-float16", "large_groups", "sliding", "hybrid", "recurrent", "own_attention", "reads_values"],
)
def test_other_architectures_match_mlx_lm(tiny, branches, name):
    batched = decoder(tiny(name), temperature=5, top_p=1)
    assert batched.batch_size == 8
    assert_matches_mlx_lm(batched, complete(batched))


def test_a_gpu_keeps_the_precision_of_the_weights(model, branches):
    dtype = str(decoder(model).model.model.norm.weight.dtype).removeprefix("mlx.core.")
    assert dtype == ("float32" if branches == "cpu" or "4-bit" not in model else model.rpartition("-")[2])


def test_a_sample_depends_only_on_its_seed_problem_and_number(model):
    together = complete(decoder(model))
    assert len({together[0, sample].text for sample in range(4)}) == 4
    assert_same_samples(complete(decoder(model, batch_size=1), REQUESTS[::-2]), together, model)
    assert complete(decoder(model, seed=1))[0, 0].text != together[0, 0].text


def test_each_step_is_queued_before_the_last_is_read(model, monkeypatch):
    batched, events = decoder(model, max_tokens=6), []
    step = sc.Batch.step
    monkeypatch.setattr(sc.Batch, "step", lambda batch: events.append("queued") or step(batch))
    for owner, name in (sc.mx, "eval"), (sc.mx.array, "item"), (sc.mx.array, "tolist"):
        read = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, read=read: events.append("read") or read(*args))
    batched.tokenizer.eos_token_ids.clear()
    batched.trusted_length = 6  # a check waits for the device too
    complete(batched, REQUESTS[:8])
    assert events == ["queued", *["queued", "read"] * 5, "read"]


def test_it_pays_for_each_prompt_once_and_not_for_finished_rows(model):
    batched, shapes = decoder(model), []
    model = batched.model

    def counting(tokens, cache):
        shapes.append(tokens.shape)
        return model(tokens, cache=cache)

    counting.layers, counting.modules, batched.model = model.layers, model.modules, counting
    generated = sum(completion.tokens for completion in complete(batched).values())
    opening = len("in: one ")
    prefilled = opening + sum(len(prompt) - 1 - opening for prompt in batched.prompts)
    spare = sum(rows * length for rows, length in shapes) - prefilled - generated
    assert 0 <= spare <= len(REQUESTS)  # running ahead costs a row one step at most
    assert max(rows for rows, _ in shapes) == 8


def test_raw_generation_stops_at_a_new_question(model):
    batched = decoder(model, raw=True)
    row = sc.Row(sc.Request(0, 0), None, [0], 70)
    for token in batched.tokenizer.encode("a Q: 5\nQ:"):
        assert row.completion is None
        batched.advance(row, token, -1)
    assert row.completion == ("a Q: 5", 9, -9, "stop")


def test_a_notebook_may_generate_from_any_thread(model):
    def job():
        return complete(decoder(model, max_tokens=5))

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


def test_model_faults_get_a_message_and_leave_no_file(cli, tiny, branches):
    run = ["run", "--limit", 1, "--out", "cache.jsonl", "--model"]
    assert "context of 2048" in cli(*run, tiny(), "--max-tokens", 2000).error
    assert "cannot load the model ./no/such/model" in cli(*run, "./no/such/model").error
    assert "cannot batch" in cli(*run, tiny("unbatchable")).error
    assert "NaN" in cli(*run, tiny("nan")).error
    assert not Path("cache.jsonl").exists()


def test_resuming_and_growing_give_the_samples_of_one_run(cli, model):
    run = ["run", "--model", model, "--max-tokens", 12, "--out"]
    cli(*run, "whole.jsonl", "--limit", 3, "--samples", 5)
    for limit, samples in ((1, 2), (3, 2), (3, 5)):
        cli(*run, "grown.jsonl", "--limit", limit, "--samples", samples)
    whole, grown = (sc.load(name).completions for name in ("whole.jsonl", "grown.jsonl"))
    assert len(whole) == len(grown) == 18
    assert_same_samples(grown, whole, model)


def test_a_real_model(cli, jsonl):
    from mlx_lm import generate

    data = jsonl([{"question": "What is 2 + 3?", "answer": 5}, {"question": "What is 10 - 4?", "answer": 6}])
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = cli("run", "--model", model, "--data", data, "--samples", 3, "--max-tokens", 24, "--json").json
    assert (result["problems"], result["cost"]["total"]["completions"]) == (2, 8)
    completions = sc.load(result["file"]).completions
    peer, tokenizer, _ = sc.load_model(sc.Settings(model))
    prompt = sc.resolve_prompt(sc.Settings(), "number").replace("{question}", "What is 10 - 4?")
    tokens = sc.encode_prompt(tokenizer, prompt, sc.Settings())
    # Only its opening: in bfloat16 on a GPU, rounding can tip a later token.
    assert completions[1, None].text.startswith(generate(peer, tokenizer, tokens, max_tokens=4))
    assert all(-2 * c.tokens < c.logprob < 0 for c in completions.values())


def test_no_pass_has_two_to_eight_tokens(tiny, branches, monkeypatch):
    lengths = set()
    plant(
        monkeypatch,
        sc.Batch,
        "call",
        lambda call, batch, x, caches: lengths.add(x.shape[1]) or call(batch, x, caches),
    )
    prompts = ["one " + "e" * tail for tail in (0, 3, 4, 5, 515)]
    for max_tokens in (7, 70):
        batched = decoder(tiny("fused-float16"), prompts=prompts, max_tokens=max_tokens)
        complete(batched, [sc.Request(problem, 0) for problem in range(5)])
        batched.describe(2)
    assert min(lengths) == 1 and max(lengths) > 512 and not lengths & set(range(2, 9))


def test_end_of_text_ends_a_reply_though_the_model_does_not_list_it(tiny):
    from transformers import AutoTokenizer

    shutil.copytree(tiny(), "m")
    tokenizer = AutoTokenizer.from_pretrained("m")
    tokenizer.add_tokens(["<|endoftext|>"], special_tokens=True)
    tokenizer.save_pretrained("m")
    assert sc.load_model(sc.Settings("m"))[1].eos_token_ids == {len(CHARACTERS), len(CHARACTERS) + 1}
