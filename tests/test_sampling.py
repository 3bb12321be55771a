"""The token draw against mlx-lm's sampler, in both array libraries."""

import importlib

import numpy as np
import pytest

import self_consistency as sc

DRAWS = 6000


@pytest.fixture(params=["numpy", "mlx.core"])
def draw(request):
    xp = importlib.import_module(request.param)

    def call(logits, rows, greedy=False, **settings):
        streams = [None if greedy else sc.Request(0, row).random(0) for row in range(rows)]
        batch = xp.array(np.tile(np.float32(logits), (rows, 1)))
        return sc.draw_tokens(xp, batch, streams, sc.Settings(**settings))

    return call


def mlx_lm_distribution(logits, monkeypatch, temperature, top_p, top_k):
    """Exact: mlx-lm's own chain, with its last step returning probabilities instead of a draw."""
    import mlx.core as mx
    from mlx_lm import sample_utils

    monkeypatch.setattr(sample_utils, "categorical_sampling", lambda x, t: mx.softmax(x / t))
    logits = mx.array(np.float32(logits))
    sampler = sample_utils.make_sampler(temperature, top_p, top_k=top_k)
    return np.array(sampler(logits - mx.logsumexp(logits)))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "temperature, top_p, top_k", [(0.7, 0.95, 0), (1, 1, 0), (3, 0.5, 0), (0.7, 1, 40), (2, 0.9, 7)]
)
def test_same_distribution_as_mlx_lm(draw, monkeypatch, tied, temperature, top_p, top_k):
    logits = 2 * np.random.default_rng(0).normal(size=300)
    logits = logits.round() if tied else logits
    expected = DRAWS * mlx_lm_distribution(logits, monkeypatch, temperature, top_p, top_k)
    tokens, logprobs = draw(logits, DRAWS, temperature=temperature, top_p=top_p, top_k=top_k)
    counts = np.bincount(tokens, minlength=300)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 4.5 * np.sqrt(expected) + 2).all()
    assert logprobs == pytest.approx((logits - np.logaddexp.reduce(logits))[tokens], abs=1e-5)


def test_the_nucleus_is_cut_before_temperature(draw):
    """Cut after it, the second token would never be drawn."""
    tokens, _ = draw(np.log([0.90, 0.06, 0.04]), DRAWS)
    assert np.bincount(tokens, minlength=3) / DRAWS == pytest.approx([0.9795, 0.0205, 0], abs=0.006)


def test_greedy_rows_and_zero_temperature_take_the_likeliest_token(draw):
    assert draw([1, 3, 2.9], 20, greedy=True)[0] == [1] * 20
    assert draw([1, 3, 2.9], 20, temperature=0)[0] == [1] * 20
    assert draw([1, 3, 2.9], 20, temperature=1e-60)[0] == [1] * 20


def test_every_request_has_a_stream_of_its_own():
    requests = [sc.Request(problem, sample) for problem in range(5) for sample in (None, 0, 1, 2)]
    assert len({request.random(seed).random() for request in requests for seed in range(3)}) == 60
