import json
import os
from typing import NamedTuple

import pytest
from tiny_models import save_tiny_model

import self_consistency as sc

os.environ["MLX_ENABLE_TF32"] = "0"  # so that float32 is float32 on every GPU
sc.import_mlx()  # before any test imports MLX


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        assert self.status != 0 and not self.out
        return self.err


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    def call(*args):
        capsys.readouterr()
        return Outcome(sc.main([str(arg) for arg in args]), *capsys.readouterr())

    return call


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="data.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        return path

    return write


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, by the name of its architecture."""
    root = tmp_path_factory.mktemp("models")

    def folder(name="plain"):
        if not (root / name).exists():
            save_tiny_model(name, root / name)
        return str(root / name)

    return folder


@pytest.fixture(params=["gpu", "cpu"])
def branches(request, monkeypatch):
    """Sends the script down a GPU's branches or a CPU's, on whichever machine this is."""
    import mlx.core as mx
    import mlx_lm  # noqa: F401  (it makes its streams when imported)

    device, cpu, gpu = mx.default_device(), mx.cpu, mx.gpu
    if request.param == "cpu":
        mx.set_default_device(cpu)
    elif device == cpu:
        monkeypatch.setattr(mx, "cpu", gpu)
        monkeypatch.setattr(mx, "gpu", cpu)
    yield request.param
    mx.set_default_device(device)


@pytest.fixture(params=["plain", "4-bit-float16", "4-bit-bfloat16"])
def model(request, tiny, branches):
    """A tiny model of the default architecture, in each precision and down each set of branches."""
    return tiny(request.param)
