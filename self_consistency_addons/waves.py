"""Faster attention: rows of similar length form a wave, which is padded only to its own longest row.

This imports MLX, so it must be imported after `import_mlx` has run.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import base
from mlx_lm.models.cache import KVCache

from self_consistency import exp_below, fused

GROWTH = 64  # tokens by which a wave's arrays grow
MAX_WAVES = 6


def new_wave(parts: Sequence[Sequence[mx.array]]) -> Any:
    """A cache of these keys and values, each [rows, kv heads, tokens, head size], padded on the left."""
    length = max(keys.shape[2] for keys, _ in parts)

    def padded(array: mx.array) -> mx.array:
        return mx.pad(array, [(0, 0), (0, 0), (length - array.shape[2], GROWTH), (0, 0)])

    wave = KVCache()
    wave.step, wave.offset, wave.shared_prompt = GROWTH, length, None
    wave.keys = mx.concatenate([padded(keys) for keys, _ in parts])
    wave.values = mx.concatenate([padded(values) for _, values in parts])
    return wave


class Mask:
    """Which tokens each row of a wave may see. All layers of a step share it."""

    def __init__(self, visible: Any) -> None:
        self.visible = None if visible.all() else mx.array(visible[:, None, None])  # [rows, 1, 1, tokens]
        self.by_heads: dict[int, mx.array] = {}

    def for_heads(self, heads: int) -> mx.array | None:
        """Metal copies a mask in every call, unless it is a contiguous [rows, heads, 1, tokens]."""
        if self.visible is not None and heads not in self.by_heads:
            rows, _, _, tokens = self.visible.shape
            self.by_heads[heads] = mx.contiguous(mx.broadcast_to(self.visible, (rows, heads, 1, tokens)))
        return self.by_heads.get(heads)


class WaveCache:
    """Stands in for mlx-lm's BatchKVCache, which pads every row to the longest.

    Here neighbouring rows of similar length form a wave, padded only to its own longest. The model
    gets lists for keys, values and mask: one that does more than pass them on to `attention` raises.
    """

    state = ()  # nothing to evaluate: the logits depend on every array here

    def __init__(self, prefilled: Any, rows: int) -> None:
        prompt = prefilled.keys_and_values()
        copies = [mx.broadcast_to(array, (rows, *array.shape[1:])) for array in prompt]
        self.lengths = np.full(rows, prefilled.offset, np.int32)
        self.waves, self.max_waves = [new_wave([copies])], MAX_WAVES
        if mx.default_device() == mx.cpu:  # it has no fused kernel to feed, so rows can share their prompt
            self.max_waves = sys.maxsize
            if rows > 1:
                self.waves = [new_wave([[array[:, :, :0] for array in copies]])]
                self.waves[0].shared_prompt = prompt

    @property
    def offset(self) -> mx.array:
        return mx.array(self.lengths)

    @property
    def nbytes(self) -> int:
        return sum(wave.nbytes for wave in self.waves)

    def borders(self) -> list[int]:
        return list(accumulate(len(wave.keys) for wave in self.waves[:-1]))

    def make_mask(self, _length: int, window_size: int | None = None, **_: object) -> list[Mask]:
        if window_size:
            return []
        waves = zip(self.waves, np.split(self.lengths, self.borders()), strict=True)
        return [Mask(np.arange(wave.offset + 1) >= wave.offset - lengths[:, None]) for wave, lengths in waves]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[list[mx.array], list[mx.array]]:
        self.lengths = self.lengths + 1
        parts = zip(self.waves, mx.split(keys, self.borders()), mx.split(values, self.borders()), strict=True)
        fetched = [wave.update_and_fetch(new_keys, new_values) for wave, new_keys, new_values in parts]
        return [keys for keys, _ in fetched], [values for _, values in fetched]

    def extend(self, other: WaveCache) -> None:
        """Each wave costs a kernel call, so past the limit the two that need least padding merge."""

        def padding(index: int) -> int:
            shorter, longer = sorted(self.waves[index : index + 2], key=lambda wave: wave.offset)
            return int(len(shorter.keys) * (longer.offset - shorter.offset))

        self.waves += other.waves
        self.lengths = np.concatenate([self.lengths, other.lengths])
        while len(self.waves) > self.max_waves:
            first = min(range(len(self.waves) - 1), key=padding)
            pair = slice(first, first + 2)
            self.waves[pair] = [new_wave([wave.keys_and_values() for wave in self.waves[pair]])]

    def filter(self, indices: list[int]) -> None:
        """Keep these rows. Only a wave that loses some is copied."""
        kept = np.zeros(len(self.lengths), bool)
        kept[indices] = True
        borders, waves = self.borders(), []
        parts = zip(self.waves, np.split(kept, borders), np.split(self.lengths, borders), strict=True)
        for wave, staying, lengths in parts:
            if not staying.any():
                continue
            if not staying.all():
                rows = mx.array(np.flatnonzero(staying))
                unused = max(0, wave.offset - int(lengths[staying].max()))
                wave.keys = wave.keys[:, :, unused:][rows]
                wave.values = wave.values[:, :, unused:][rows]
                wave.offset -= unused
            waves.append(wave)
        self.waves, self.lengths = waves, self.lengths[kept]


def attend_on_cpu(
    queries: mx.array, keys: mx.array, values: mx.array, prompt: Sequence[mx.array]
) -> mx.array:
    """For scaled [rows, kv heads, group, head size] queries, of rows that share their prompt."""

    def flip(array: mx.array) -> mx.array:
        return array.swapaxes(0, 2)  # so that all rows meet the prompt in one product

    on_prompt = flip(flip(queries) @ prompt[0].swapaxes(2, 3))
    on_own = queries @ keys.swapaxes(2, 3)
    peak = mx.maximum(on_prompt.max(axis=3, keepdims=True), on_own.max(axis=3, keepdims=True))
    of_prompt, of_own = fused(exp_below)(on_prompt, peak), fused(exp_below)(on_own, peak)
    total = of_prompt.sum(axis=3, keepdims=True) + of_own.sum(axis=3, keepdims=True)
    return (flip(flip(of_prompt) @ prompt[1]) + of_own @ values) / total


def attention(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None
) -> mx.array:
    """Replaces mlx-lm's attention helper, since a cache has no other way to see the queries."""
    if not isinstance(cache, WaveCache):
        usual: mx.array = base.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
        return usual
    if sinks is not None:
        raise TypeError("waves take no attention sinks")
    rows, heads, _, head_size = queries.shape
    # On a CPU, the queries that share keys make one product. Metal would read the keys for each all the same.
    if mx.default_device() == mx.cpu:
        queries = queries.reshape(rows, keys[0].shape[1], -1, head_size)
    mixed = []
    by_wave = mx.split(queries, cache.borders())
    for wave, q, k, v, visible in zip(cache.waves, by_wave, keys, values, mask, strict=True):
        if wave.shared_prompt:
            mixed.append(attend_on_cpu(q * scale, k, v, wave.shared_prompt))
        else:
            mixed.append(
                mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=visible.for_heads(q.shape[1]))
            )
    return mx.concatenate(mixed).reshape(rows, heads, 1, -1)
