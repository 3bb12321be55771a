"""Time the token draw alone against mlx-lm's sampler, at the default model's vocabulary.

uv run benchmarks/sampler.py
"""

import timeit

import numpy as np

import self_consistency as sc

VOCABULARY = 151_936


def race(rows: int) -> list[object]:
    import mlx.core as mx
    from mlx_lm.sample_utils import make_sampler

    settings, random = sc.Settings(), np.random.default_rng(0)
    # Probabilities that fall as a power of their rank, as a language model's roughly do.
    ranks = random.permuted(np.tile(np.arange(1, VOCABULARY + 1), (rows, 1)), axis=1)
    logits = mx.array((-1.5 * np.log(ranks)).astype(np.float32))
    streams = [sc.Request(0, row).random(0) for row in range(rows)]
    theirs = make_sampler(settings.temperature, settings.top_p)
    on_cpu = mx.default_device() == mx.cpu
    contenders = [
        lambda: mx.eval(theirs(logits - mx.logsumexp(logits, axis=-1, keepdims=True))),
        lambda: sc.draw_batch(logits, streams, settings, on_cpu),
        lambda: sc.draw_batch(logits, streams, settings, on_cpu=False),
    ]
    peer, *ours = (1000 * min(timeit.repeat(call, number=1, repeat=3)) for call in contenders)
    return [rows, f"{peer:.1f} ms", *(f"{ms:.1f} ms, {peer / ms:.1f}x" for ms in ours)]


if __name__ == "__main__":
    sc.import_mlx()
    print(sc.table(["Rows", "mlx-lm", "Ours", "Ours, in MLX as on a GPU"], map(race, (32, 128))))
