"""Replay the shipped run's lengths on random 4-bit weights in the default model's shape. No download.

uv run benchmarks/replay.py

On a GPU it races mlx-lm. On a CPU it narrows the model and counts what a GPU would be given to do.
"""

import argparse
import io
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import racing

import self_consistency as sc

[SHIPPED] = (Path(__file__).parents[1] / "results").glob("SmolLM2-1.7B-*-a8781117.jsonl")
LAYERS = 28
FULL = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "vocab_size": 151_936}
NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 256}
JOBS = {
    "default": sc.Plan(),
    "--samples 5": sc.Plan(samples=5),
    "--samples 1": sc.Plan(samples=1),
    "--early-stop 0.95": sc.Plan(early_stop=0.95),
}


class Tokenizer:
    """A token for every four characters, after 30 for the chat template. No token ends a reply."""

    has_chat_template, chat_template = True, ""
    eos_token_ids = ()

    def encode(self, text: str) -> list[int]:
        return [0] * 30 + list(text.encode()[::4])

    def apply_chat_template(self, messages: list[dict[str, str]], **_: object) -> list[int]:
        return self.encode(messages[-1]["content"])

    def decode(self, _tokens: list[int]) -> str:
        return ""


class Job(NamedTuple):
    plan: sc.Plan
    problems: int
    shape: dict[str, int]
    layers: int = LAYERS

    def model(self) -> Any:
        sc.import_mlx()
        import mlx.core as mx
        from mlx.nn.layers.quantized import quantize
        from mlx_lm.models import qwen2

        fixed = {"model_type": "qwen2", "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
        model = qwen2.Model(qwen2.ModelArgs(num_hidden_layers=self.layers, **fixed, **self.shape))
        model.set_dtype(mx.float16)
        quantize(model, group_size=64, bits=4)
        return model

    def prompts(self, shipped: sc.Run) -> list[str]:
        return sc.fill_prompts(sc.Settings(), "number", shipped.problems[: self.problems])

    def prepare(self, batch_size: int | None) -> Callable[[], int]:
        """Loads the product's decoder. The result runs it, each row ending as its shipped completion did."""
        shipped, is_counting = sc.load(SHIPPED), self.shape is NARROW

        class Replaying(sc.Decoder):
            def passes_rehearsal(self) -> bool:
                return True

            def is_sound(self, rows: list[sc.Row]) -> bool:
                """On a CPU the values are made up. On a GPU the check is part of the time."""
                self.trusted_length = (
                    max(len(row.tokens) for row in rows) if is_counting else self.trusted_length
                )
                return is_counting or super().is_sound(rows)

            def advance(self, row: sc.Row, token: int, logprob: float) -> None:
                super().advance(row, token, logprob)
                completion = shipped.completions[row.request]
                row.completion = completion if len(row.tokens) == completion.tokens else None

        with patch.object(sc, "load_model", return_value=(self.model(), Tokenizer(), 32_768)):
            decoder = Replaying(sc.Settings(), sc.Runtime(batch_size), self.prompts(shipped))
        run = sc.Run("replay", "number", shipped.problems[: self.problems])

        def generate() -> int:
            sc.generate_missing(run, self.plan, decoder, run.add)
            return int(sc.total_tokens(run.completions.values()))

        return generate

    def ours(self, batch_size: int | None) -> racing.Timed:
        generate = self.prepare(batch_size)
        start = perf_counter()
        return generate(), perf_counter() - start

    def for_peers(self) -> tuple[Any, Any, list[racing.Work]]:
        shipped, works = sc.load(SHIPPED), []
        for problem, prompt in enumerate(self.prompts(shipped)):
            requests = [sc.Request(problem, sample) for sample in (None, *range(self.plan.samples))]
            lengths = [shipped.completions[request].tokens or 0 for request in requests]
            works.append(racing.Work(Tokenizer().encode(prompt), lengths))
        return self.model(), Tokenizer(), works


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Counts what is asked of the device. Prefills and copies count towards the nodes."""
    import mlx.core as mx
    from mlx.utils import tree_flatten

    counts = Counter[str]()
    newest_step = None

    def queued(*arrays: object) -> None:
        graph = io.StringIO()
        mx.export_to_dot(
            graph, [leaf for leaf in dict(tree_flatten(arrays)).values() if isinstance(leaf, mx.array)]
        )
        counts["nodes"] += graph.getvalue().count("shape=rectangle")

    def stepped(batch: sc.Batch, step: Callable[[sc.Batch], mx.array] = sc.Batch.step) -> mx.array:
        nonlocal newest_step
        newest_step = step(batch)
        waves = batch.caches[0].waves
        counts.update(steps=1, calls=len(waves))
        counts["tiles"] += -(-len(batch.rows) // 32)
        counts["slots"] = max(counts["slots"], sum(wave.keys.shape[0] * wave.keys.shape[2] for wave in waves))
        return newest_step

    def waited(*arrays: object) -> None:
        counts.update(waits=1, idle=any(array is newest_step for array in arrays))

    def spy(owner: object, name: str, observe: Callable[..., None]) -> Any:
        original = getattr(owner, name)

        def observed(*args: object) -> object:
            observe(*args)
            return original(*args)

        return patch.object(owner, name, observed)

    # A GPU runs each of these as one node, where a CPU spells it out. The values do not matter here.
    fused = {
        "rms_norm": lambda x, *_: mx.tanh(x),
        "rope": lambda x, *_, **__: mx.negative(x),
        "scaled_dot_product_attention": lambda queries, *inputs, **_: mx.depends(queries, list(inputs)),
    }

    def product(x: mx.array, weight: mx.array, **_: object) -> object:
        """One node too, with none of the arithmetic, which would take most of a CPU's time."""
        return mx.depends(mx.array(np.zeros((*x.shape[:-1], len(weight)), np.float16)), [x])

    with ExitStack() as patches:
        patches.enter_context(patch.object(mx, "quantized_matmul", product))
        patches.enter_context(patch.dict(vars(mx.fast), fused))
        patches.enter_context(patch.object(sc.Batch, "step", stepped))
        patches.enter_context(spy(mx, "async_eval", queued))
        for owner, name in (mx, "eval"), (mx, "synchronize"), (mx.array, "item"), (mx.array, "tolist"):
            patches.enter_context(spy(owner, name, waited))
        yield counts


def count(plan: sc.Plan, problems: int, batch_size: int) -> list[str]:
    """Every layer adds the same nodes, so runs with one layer and with two give the count for all."""
    nodes = []
    for layers in (1, 2):
        generate = Job(plan, problems, NARROW, layers).prepare(batch_size)
        with counting() as counts:
            tokens = generate()
        nodes.append(counts["nodes"])
    steps = counts["steps"]
    slot_bytes = LAYERS * 2 * 2 * 128 * 2  # keys and values, kv heads, head size, float16
    return [
        f"{tokens:,}",
        f"{steps:,}",
        f"{np.polyval(np.polyfit((1, 2), nodes, 1), LAYERS) / steps:,.0f}",
        f"{counts['calls'] / steps:.1f}",
        f"{counts['waits'] / steps:.2f}",
        f"{counts['idle']}",
        f"{tokens / 32 / counts['tiles']:.0%}",
        f"{counts['slots'] * slot_bytes / 1e9:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--problems", type=int, help="default: 24 on a GPU, 150 on a CPU")
    racing.add_arguments(parser)
    args = parser.parse_args()
    if not racing.on_cpu():
        import mlx.core as mx

        print(mx.device_info()["device_name"])
        print(racing.race(Job(sc.Plan(), args.problems or 24, FULL), args, {}))
        return
    racing.take_gpu_branches()
    header = ["Job", "Tokens", "Steps", "Nodes a step", "Attention calls a layer", "Waits a step"]
    header += ["Waits with nothing queued", "Tiles filled", "Peak KV, GB"]
    sizes = args.problems or 150, args.batch_size or 128
    print(sc.table(header, [[name, *count(plan, *sizes)] for name, plan in JOBS.items()]))


if __name__ == "__main__":
    main()
