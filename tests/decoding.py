"""A small job for the decoder, and plain mlx-lm to hold it to."""

from collections import deque

import numpy as np

import self_consistency as sc

PROMPTS = ["one 1", "one 22 tenses in a season 3456", "one", "one 987 stones"]
REQUESTS = [sc.Request(problem, sample) for problem in range(4) for sample in (None, 0, 1, 2, 3)]


def decoder(folder, batch_size=8, prompts=PROMPTS, **settings):
    settings = sc.Settings(folder, **{"max_tokens": 70, **settings})
    return sc.Decoder(settings, sc.Runtime(batch_size), prompts)


def complete(decoder, requests=REQUESTS):
    return dict(decoder.generate(deque(requests), lambda tokens: None))


def rounding(folder):
    """How far a token's log-probability may move with the kernel that computes it."""
    return 0.03 if "bfloat16" in folder else 0.004 if "float16" in folder else 2e-4


def assert_same_samples(first, second, folder):
    """In 16 bits, rounding now and then tips a draw, after which a sample goes its own way."""
    same = [request for request in first if first[request].text == second[request].text]
    assert len(same) >= len(first) * (0.5 if "float16" in folder else 1)
    for request in same:
        allowed = rounding(folder) * first[request].tokens ** 0.5 + 1e-4
        assert abs(first[request].logprob - second[request].logprob) < allowed


def assert_matches_mlx_lm(batched, completions):
    """Against a second copy of the model, as it is on disk, with mlx-lm's own attention and cache."""
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.generate import generate_step

    folder = batched.settings.model
    model, tokenizer = load(folder, adapter_path=batched.settings.adapter_path)
    for (problem, sample), (text, count, logprob, finish) in completions.items():
        tokens = tokenizer.encode(text + "</s>" * (finish == "stop"))
        forced = iter([*tokens, 0])  # mlx-lm draws one token ahead
        steps = generate_step(
            mx.array(batched.prompts[problem]),
            model,
            max_tokens=count,
            sampler=lambda _, forced=forced: mx.array([next(forced)]),
        )
        logprobs = np.array([step.tolist() for _, step in steps])
        chosen = logprobs[np.arange(count), tokens]
        assert abs(chosen.sum() - logprob) < rounding(folder) * count**0.5 + 1e-4
        assert sample is not None or (logprobs.max(axis=1) - chosen).max() < rounding(folder)


def is_fast(decoder):
    return decoder.batch_type is not sc.Batch


def plant(monkeypatch, owner, name, faulty):
    """`faulty` gets the original, and then its arguments."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: faulty(original, *args, **options))


def assert_fault_is_avoided(folder, capsys, message, requests=REQUESTS, batch_size=8, **settings):
    batched = decoder(folder, batch_size, **{"temperature": 5, "top_p": 1, "max_tokens": 20} | settings)
    given = list(batched.generate(deque(requests), lambda tokens: None))
    assert message in capsys.readouterr().err
    assert len(given) == len(requests) and set(dict(given)) == set(requests)
    assert_matches_mlx_lm(batched, dict(given))
