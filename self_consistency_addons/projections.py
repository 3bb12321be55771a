"""Fewer, larger products: linear layers that read the same input are multiplied as one.

This imports MLX, so it must be imported after `import_mlx` has run.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedLinear

SHARE_AN_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def layout(linear: Any) -> object:
    """All that defines a linear layer but the number of its outputs."""
    arrays = {name: (array.shape[1:], array.dtype) for name, array in linear.items()}
    return type(linear), arrays, [getattr(linear, name, None) for name in ("bits", "group_size", "mode")]


def can_join(parts: list[Any]) -> bool:
    """Not if one has an adapter, or is quantized differently from the others."""
    return all(type(part) in (Linear, QuantizedLinear) and layout(part) == layout(parts[0]) for part in parts)


class Joined:
    """Some linear layers of `owner`, as one. They keep working, on views of its weights."""

    def __init__(self, owner: Any, names: tuple[str, ...]) -> None:
        self.owner, self.names = owner, names
        parts = [owner[name] for name in names]
        self.borders = list(accumulate(len(part.weight) for part in parts[:-1]))
        self.whole = copy.copy(parts[0])
        for key in parts[0]:
            self.whole[key] = mx.concatenate([part[key] for part in parts])
            for part, view in zip(parts, mx.split(self.whole[key], self.borders), strict=True):
                part[key] = view

    def stand_ins(self) -> dict[str, Callable[[mx.array], mx.array]]:
        """One for each layer, for one pass of the model. The first to see an input multiplies for all."""
        last_input, outputs = None, list[mx.array]()

        def output(index: int, x: mx.array) -> mx.array:
            nonlocal last_input, outputs
            if x is not last_input:
                last_input, outputs = x, list(mx.split(self.whole(x), self.borders, axis=-1))
            return outputs[index]

        return {name: partial(output, index) for index, name in enumerate(self.names)}


def join_projections(model: Any) -> list[Joined]:
    """Call this before the weights are read, so that they are never held twice."""
    return [
        Joined(layer, names)
        for layer in model.modules()
        for names in SHARE_AN_INPUT
        if can_join([layer.get(name) for name in names])
    ]
