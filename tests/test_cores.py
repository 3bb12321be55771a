"""What is replaced on a CPU gives MLX's own results, for any number of cores."""

import subprocess
import sys

import numpy as np
import pytest

import self_consistency as sc


@pytest.fixture(params=[1, 2, 3, 4, 16])
def cores(request, monkeypatch):
    threads = sc.cpu_cores()
    monkeypatch.setattr(sc, "cpu_cores", lambda: request.param)
    sc.cpu_streams.cache_clear()
    yield request.param
    sc.cpu_streams.cache_clear()
    if blas := sc.openblas():
        blas.openblas_set_num_threads(threads)


@pytest.mark.parametrize("length", [1, 2, 5, 64])
def test_shares_cover_everything_once_and_none_is_empty(cores, length):
    parts = [range(length)[share] for share in sc.shares(length)]
    assert [index for part in parts for index in part] == list(range(length))
    assert all(parts) and len(parts) <= cores


def test_the_activation_equals_mlx_lms(cores):
    from mlx_lm.models.activations import swiglu

    gate = sc.mx.linspace(-200, 200, 4001)
    assert np.allclose(sc.swiglu(gate, gate + 1), swiglu(gate, gate + 1), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(), (1, 1), (5, 1), (2, 9)])
def test_tuned_layers_equal_the_originals(cores, shape):
    from mlx import nn

    sc.mx.random.seed(0)
    embedding, biased, plain = nn.Embedding(11, 7), nn.Linear(7, 13), nn.Linear(13, 7, bias=False)
    tokens = sc.mx.random.randint(0, 11, shape)

    def logits():
        return np.array(embedding.as_linear(plain(biased(embedding(tokens)))))

    before, weight = logits(), np.array(biased.weight)
    model = nn.Sequential(embedding, biased, plain)
    sc.tune_for_cpu(model)
    assert logits() == pytest.approx(before, abs=1e-5)
    # Some models read a layer's weight themselves, and the memory plan counts each weight once.
    assert np.array_equal(biased.weight, weight) and len(sc.weights(model)) == 4


def test_stacked_weights_and_many_cores_keep_the_threads_of_blas(cores):
    from mlx import nn
    from mlx_lm.models.switch_layers import SwitchLinear

    if not (blas := sc.openblas()):
        pytest.skip("needs OpenBLAS")
    sc.tune_for_cpu(nn.Linear(4, 4))
    assert blas.openblas_get_num_threads() == (16 if cores == 16 else 1)
    sc.tune_for_cpu(SwitchLinear(4, 4, 3))
    assert blas.openblas_get_num_threads() == cores


@pytest.mark.parametrize(
    "first, warned",
    [
        ("pass", False),
        ("import mlx.core", True),
        ("sc.import_mlx(); import mlx.core", False),
        ("sc.ctypes.CDLL('libopenblas.so.0', sc.ctypes.RTLD_GLOBAL); import mlx.core", False),
    ],
)
def test_a_program_that_imported_mlx_too_early_for_openblas_is_told(first, warned):
    if not sc.openblas():
        pytest.skip("needs OpenBLAS")
    program = f"import self_consistency as sc; {first}; sc.import_mlx()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ("too early" in done.stderr) == warned
