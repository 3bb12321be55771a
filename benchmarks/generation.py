"""Time the decoder against mlx-lm on the same work. Runs unchanged on a Mac or on Linux.

uv run benchmarks/generation.py
"""

import argparse
import multiprocessing
import platform
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import self_consistency as sc

EXAMPLES = Path(__file__).parents[1] / "docs" / "eight-examples.txt"
SCENARIOS = {"short": (None, 128), "examples": (EXAMPLES, 128), "long": (None, 512)}
ROWS = 1 + sc.Plan.samples


class Job(NamedTuple):
    settings: sc.Settings
    problems: int


def product(job: Job, batch_size: int | None) -> tuple[int, float]:
    """The whole of `run` after the model has loaded, cache writes included."""
    with tempfile.TemporaryDirectory() as folder:
        plan, runtime = sc.Plan(limit=job.problems), sc.Runtime(batch_size)
        run, _ = sc.generate(job.settings, plan, out=Path(folder, "run.jsonl"), runtime=runtime)
    return sum(c.tokens or 0 for c in run.completions.values()), run.seconds or 0


def load_peer(job: Job) -> tuple[Any, Any, list[list[int]], sc.Json]:
    """The product's weights, precision, BLAS and prompts.

    All rows share one sampler, since a greedy row would put mlx-lm on its slow per-row path.
    """
    settings = job.settings
    model, tokenizer, _ = sc.load_model(settings.model)
    from mlx_lm.sample_utils import make_sampler

    sc.read_weights(model)
    problems, answer_type = sc.load_problems(sc.BUNDLED_PROBLEMS)
    template = sc.resolve_prompt(settings, answer_type)
    texts = [sc.fill_prompt(template, problem.question) for problem in problems[: job.problems]]
    sampler = make_sampler(settings.temperature, settings.top_p)
    prompts = [sc.encode_prompt(tokenizer, text, raw=False) for text in texts]
    return model, tokenizer, prompts, {"max_tokens": settings.max_tokens, "sampler": sampler}


def batched(job: Job, batch_size: int) -> tuple[int, float]:
    model, tokenizer, prompts, options = load_peer(job)
    from mlx_lm import batch_generate

    copies = [prompt for prompt in prompts for _ in range(ROWS)]
    start = time.perf_counter()
    reply = batch_generate(model, tokenizer, copies, completion_batch_size=batch_size, **options)
    return reply.stats.generation_tokens, time.perf_counter() - start


def one_at_a_time(job: Job, repeats: int) -> tuple[int, float]:
    model, tokenizer, prompts, options = load_peer(job)
    from mlx_lm import stream_generate

    start = time.perf_counter()
    replies = (stream_generate(model, tokenizer, p, **options) for p in prompts * repeats)
    return sum(1 for reply in replies for _ in reply), time.perf_counter() - start


def measure(contender: Callable[..., tuple[int, float]], *args: Any) -> tuple[float, ...]:
    """Tokens, seconds, and the peak bytes of MLX and of the process."""
    tokens, seconds = contender(*args)
    import mlx.core as mx

    unit = 1 if sys.platform == "darwin" else 1024
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return tokens, seconds, mx.get_peak_memory(), resident


def race(job: Job, args: argparse.Namespace) -> str:
    contenders: dict[str, tuple[Any, ...]] = {"self-consistency": (product, job, args.batch_size)}
    contenders |= {f"batch_generate, {size}": (batched, job, size) for size in args.peer_batch}
    if args.one_at_a_time:
        contenders["one at a time"] = (one_at_a_time, job, args.one_at_a_time)
    rows, speeds = [], []
    for name, call in contenders.items():
        # A process each, so that none inherits another's memory or the decoder's helpers.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            tokens, seconds, *peaks = pool.submit(measure, *call).result()
        speeds.append(tokens / seconds)
        memory = [f"{peak / 1e9:.2f}" for peak in peaks]
        rows.append([name, tokens, f"{speeds[-1]:.1f}", f"{speeds[0] / speeds[-1]:.2f}x", *memory])
        print(*rows[-1], file=sys.stderr)
    return sc.table(["Method", "Tokens", "Tokens/s", "Our lead", "MLX, GB", "Process, GB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scenario", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--problems", nargs="+", type=int, default=[6])
    parser.add_argument("--max-tokens", type=int, help="in place of the scenario's")
    parser.add_argument("--batch-size", type=int, help="the product's; by default it chooses")
    parser.add_argument("--peer-batch", nargs="*", type=int, default=[32, 64, 128])
    parser.add_argument(
        "--one-at-a-time",
        type=int,
        default=2,
        help=f"completions for each problem; its speed is the same for all {ROWS}; 0 skips it",
    )
    args = parser.parse_args()
    print(f"{args.model} on {platform.platform()}")
    for scenario in args.scenario:
        path, max_tokens = SCENARIOS[scenario]
        prompt = sc.read_prompt(str(path)) if path else None
        settings = sc.Settings(args.model, prompt, max_tokens=args.max_tokens or max_tokens)
        for problems in args.problems:
            title = f"{scenario}: {problems} problems x {ROWS}, {settings.max_tokens} tokens"
            print(f"\n{title}\n\n{race(Job(settings, problems), args)}", flush=True)


if __name__ == "__main__":
    main()
