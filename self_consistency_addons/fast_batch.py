"""A batch that puts our own parts into mlx-lm's model, for the length of each pass.

This imports MLX, so it must be imported after `import_mlx` has run.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models import activations, base
from mlx_lm.models.cache import KVCache

from self_consistency import Batch, Draw, fused
from self_consistency_addons import waves
from self_consistency_addons.projections import Joined, join_projections

PATCHING = threading.Lock()
Patch = tuple[dict[str, Any], str, Any]  # a namespace, a name in it, and what stands in for that


def swiglu_on_cpu(gate: mx.array, x: mx.array) -> mx.array:
    return gate * x / (1 + math.e**-gate)


def helper_patches(model: Any) -> Iterator[Patch]:
    """Models import mlx-lm's helpers by name, so each model's own module must be changed."""
    helpers = [("scaled_dot_product_attention", base.scaled_dot_product_attention, waves.attention)]
    if mx.default_device() == mx.cpu:
        helpers.append(("swiglu", activations.swiglu, fused(swiglu_on_cpu)))
    for module in {sys.modules[type(layer).__module__] for layer in model.modules()}:
        for name, theirs, ours in helpers:
            if getattr(module, name, None) is theirs:
                yield vars(module), name, ours


class FastBatch(Batch):
    def __init__(self, model: Any, draw: Draw, helpers: list[Patch], projections: list[Joined]) -> None:
        super().__init__(model, draw)
        self.helpers, self.projections = helpers, projections

    def call(self, tokens: mx.array, caches: list[Any]) -> mx.array:
        """mlx-lm is changed only for the length of this call, so every other user of it sees the original."""
        patches = self.helpers + [
            (joined.owner, name, stand_in)
            for joined in self.projections
            for name, stand_in in joined.stand_ins().items()
        ]
        with PATCHING:
            originals = [(namespace, name, namespace[name]) for namespace, name, _ in patches]
            try:
                for namespace, name, ours in patches:
                    namespace[name] = ours
                return super().call(tokens, caches)
            finally:
                for namespace, name, theirs in originals:
                    namespace[name] = theirs

    def copies(self, layer: Any, rows: int) -> Any:
        return waves.WaveCache(layer, rows) if type(layer) is KVCache else super().copies(layer, rows)

    def growth(self) -> int:
        in_waves = all(type(layer) is waves.WaveCache for layer in self.caches)
        return waves.GROWTH if in_waves else super().growth()


def prepare(model: Any) -> Callable[[Any, Draw], Batch]:
    """What makes batches for this model, whose weights have not been read yet."""
    with PATCHING:
        helpers = list(helper_patches(model))
    return partial(FastBatch, helpers=helpers, projections=join_projections(model))
