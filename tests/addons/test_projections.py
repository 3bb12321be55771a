"""Joined linear layers, against the same layers on their own."""

import gc

import mlx.core as mx
import mlx.nn as nn
import pytest
from decoding import assert_fault_is_avoided, decoder, plant

import self_consistency as sc
from self_consistency_addons import projections


def feed_forward(gate, up):
    layer = nn.Module()
    layer.gate_proj, layer.up_proj = gate, up
    return layer


def linear(outputs=8, bias=True, **quantization):
    layer = nn.Linear(64, outputs, bias)
    return layer.to_quantized(**quantization) if quantization else layer


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"bits": 4}, {"bits": 6}, {"mode": "mxfp4"}])
def test_each_stand_in_gives_what_its_layer_gave_for_any_input(options):
    mx.random.seed(0)
    layer = feed_forward(linear(8, **options), linear(24, **options))
    inputs = list(mx.random.normal((2, 3, 1, 64)))
    calls = [(name, x) for name in ("up_proj", "gate_proj") for x in (*inputs, inputs[1])]
    before = [layer[name](x) for name, x in calls]
    [joined] = projections.join_projections(layer)
    stand_ins = joined.stand_ins()
    for (name, x), expected in zip(calls, before, strict=True):
        assert mx.allclose(stand_ins[name](x), expected, atol=1e-5)
        assert mx.allclose(layer[name](x), expected, atol=1e-5)


@pytest.mark.parametrize(
    "gate, up",
    [
        ({}, {"bits": 4}),
        ({"bits": 4}, {"bits": 6}),
        ({"bits": 4, "group_size": 32}, {"bits": 4}),
        ({}, {"bias": False}),
    ],
)
def test_layers_that_differ_stay_apart(gate, up):
    assert projections.join_projections(feed_forward(linear(**gate), linear(**up))) == []


def test_a_step_makes_four_products_a_layer_in_place_of_seven(model, monkeypatch):
    batched, products = decoder(model), []
    for kind in (nn.Linear, nn.QuantizedLinear):
        plant(monkeypatch, kind, "__call__", lambda multiply, *args: products.append(1) or multiply(*args))

    def count(batch):
        products.clear()
        batch.prefill([1])
        return len(products)

    assert [count(batched.new_batch()), count(batched.plain)] == [2 * 4 + 1, 2 * 7 + 1]  # with the head


def test_the_weights_are_held_once():
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    layer = feed_forward(linear(8192), linear(8192))
    [joined] = projections.join_projections(layer)
    sc.read_weights(layer)
    mx.eval(joined.whole.parameters())
    mx.synchronize()
    weights = sum(weight.nbytes for weight in sc.parameters_of(layer))
    assert mx.get_active_memory() - before == pytest.approx(weights, rel=0.1)


def test_outputs_given_to_the_wrong_layer_are_caught_and_avoided(model, monkeypatch, capsys):
    def faulty(stand_ins, joined):
        right = stand_ins(joined)
        return right | {"k_proj": right["v_proj"]} if "k_proj" in right else right

    plant(monkeypatch, projections.Joined, "stand_ins", faulty)
    assert_fault_is_avoided(model, capsys, "uses mlx-lm's caches", max_tokens=8)
