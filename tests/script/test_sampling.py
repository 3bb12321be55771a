"""The token draw against mlx-lm's sampler."""

import numpy as np
import pytest

import self_consistency as sc

DRAWS = 6000


def draw(logits, rows, greedy=False, dtype="float32", **settings):
    streams = [None if greedy else sc.Request(0, row).random(0) for row in range(rows)]
    batch = sc.mx.array(np.tile(np.float32(logits), (rows, 1))).astype(getattr(sc.mx, dtype))
    tokens, logprobs = sc.Draw(sc.Settings(**settings))(batch, streams).tolist()
    return [int(token) for token in tokens], logprobs


def mlx_lm_distribution(logits, monkeypatch, temperature, top_p, top_k, min_p):
    """Exact: mlx-lm's own chain, with its last step returning probabilities instead of a draw."""
    import mlx.core as mx
    from mlx_lm import sample_utils

    monkeypatch.setattr(sample_utils, "categorical_sampling", lambda x, t: mx.softmax(x / t))
    logits = mx.array(np.float32(logits))
    sampler = sample_utils.make_sampler(temperature, top_p, min_p, top_k=top_k)
    return np.array(sampler(logits - mx.logsumexp(logits)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "temperature, top_p, top_k, min_p",
    [(0.7, 0.95, 0, 0), (1, 0.5, 0, 0), (1, 1, 0, 0), (0.7, 0.2, 0, 0), (3, 0.5, 0, 0), (0.7, 1, 40, 0),
     (2, 0.9, 7, 0), (1, 1, 2, 0), (2, 1, 0, 0.05),
     (0.9, 0.8, 0, 0.01), (1, 0.95, 0, 0.1), (1.5, 0.9, 30, 0.04), (1.2, 0.95, 0, 0.02)],
)  # fmt: skip
def test_same_distribution_as_mlx_lm(monkeypatch, dtype, temperature, top_p, top_k, min_p):
    settings = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p}
    logits = 2 * np.random.default_rng(0).normal(size=300)
    logits = logits if dtype == "float32" else logits.round()  # as in 16 bits, many tie
    expected = DRAWS * mlx_lm_distribution(logits, monkeypatch, **settings)
    tokens, logprobs = draw(logits, DRAWS, dtype=dtype, **settings)
    counts = np.bincount(tokens, minlength=300)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 4.5 * np.sqrt(expected) + 2).all()
    assert logprobs == pytest.approx((logits - np.logaddexp.reduce(logits))[tokens], abs=1e-5)


def test_the_nucleus_is_cut_before_temperature():
    """Cut after it, the second token would never be drawn."""
    tokens, _ = draw(np.log([0.90, 0.06, 0.04]), DRAWS)
    assert np.bincount(tokens, minlength=3) / DRAWS == pytest.approx([0.9795, 0.0205, 0], abs=0.006)


def test_greedy_rows_and_zero_temperature_take_the_likeliest_token():
    assert draw([1, 3, 2.9], 20, greedy=True)[0] == [1] * 20
    assert draw([1, 3, 2.9], 20, temperature=0)[0] == [1] * 20
    assert draw([1, 3, 2.9], 20, temperature=1e-60)[0] == [1] * 20


def test_every_request_has_a_stream_of_its_own():
    requests = [sc.Request(problem, sample) for problem in range(5) for sample in (None, 0, 1, 2)]
    assert len({request.random(seed).random() for request in requests for seed in range(3)}) == 60


def test_impossible_tokens_are_never_drawn_from_a_large_vocabulary():
    logits = np.full(151_936, -np.inf)
    logits[[5, 70_000, 151_935]] = 0
    for settings in ({}, {"top_k": 40}, {"top_p": 1}, {"temperature": 2}):
        tokens, logprobs = draw(logits, 40, **settings)
        assert set(tokens) == {5, 70_000, 151_935} and logprobs == pytest.approx([np.log(1 / 3)] * 40)


@pytest.mark.parametrize("top_p", [0.5, 0.8, 0.95])
def test_rejected_proposals_do_not_favour_the_likeliest_token(top_p):
    """The worst case: all but equal tokens, so that a share 1 - top-p of the proposals is rejected."""
    tokens, _ = draw(-1e-4 * np.arange(2000), DRAWS, temperature=1, top_p=top_p)
    assert tokens.count(0) < 3 * DRAWS / (2000 * top_p) and max(tokens) < 2000 * top_p
