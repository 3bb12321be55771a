"""Time the token draw alone against mlx-lm's sampler, at the default model's vocabulary.

uv run benchmarks/sampler.py
"""

import timeit

import numpy as np
import racing

import self_consistency as sc

ROWS, VOCABULARY = 128, 151_936
CASES = {
    "default": sc.Settings(),
    "--top-k 40 --top-p 1": sc.Settings(top_k=40, top_p=1),
    "--temperature 1.2": sc.Settings(temperature=1.2),
}


def race(settings: sc.Settings) -> list[str]:
    import mlx.core as mx
    from mlx_lm.sample_utils import make_sampler

    # Probabilities that fall as a power of their rank, as a language model's roughly do.
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(1, VOCABULARY + 1), (ROWS, 1)), axis=1)
    logits = mx.array((-1.5 * np.log(ranks)).astype(np.float32))
    streams = [sc.Request(0, row).random(0) for row in range(ROWS)]
    sampler, draw = (
        make_sampler(settings.temperature, settings.top_p, top_k=settings.top_k),
        sc.Draw(settings),
    )
    contenders = [
        lambda: mx.eval(sampler(logits - mx.logsumexp(logits, axis=-1, keepdims=True))),
        lambda: mx.eval(draw(logits, streams)),
    ]
    theirs, ours = (1000 * min(timeit.repeat(call, number=1, repeat=3)) for call in contenders)
    mx.reset_peak_memory()
    contenders[1]()
    peak = mx.get_peak_memory() - logits.nbytes
    return [f"{theirs:,.1f}", f"{ours:,.1f}", f"{theirs / ours:.1f}x", f"{peak / 1e6:.0f}"]


if __name__ == "__main__":
    racing.take_gpu_branches()
    rows = [[name, *race(settings)] for name, settings in CASES.items()]
    print(sc.table(["Settings", "mlx-lm, ms", "Ours, ms", "Our lead", "Our peak, MB"], rows))
