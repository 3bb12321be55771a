"""Races a job against mlx-lm's ways of doing the same work, each in a process of its own."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

import self_consistency as sc

Timed = tuple[int, float]  # tokens and seconds


class Work(NamedTuple):
    prompt: list[int]
    max_tokens: list[int]  # for each completion


class Job(Protocol):
    def ours(self, batch_size: int | None) -> Timed: ...

    def for_peers(self) -> tuple[Any, Any, list[Work]]:
        """The same model, tokenizer and prompts."""


def on_cpu() -> bool:
    sc.import_mlx()
    import mlx.core as mx

    return mx.default_device() == mx.cpu


def take_gpu_branches() -> None:
    """With the two names swapped, the script takes a CPU for a GPU."""
    if on_cpu():
        import mlx.core as mx
        import mlx_lm  # noqa: F401  (it makes its streams when imported)

        vars(mx).update(cpu=mx.gpu, gpu=mx.cpu)


def ours_as_on_a_gpu(job: Job, batch_size: int | None) -> Timed:
    take_gpu_branches()
    return job.ours(batch_size)


def ours_alone(job: Job, batch_size: int | None) -> Timed:
    sc.ADDONS = sc.Addons()
    return ours_as_on_a_gpu(job, batch_size)


def load_peer(job: Job) -> tuple[Any, Any, list[Work], Any]:
    """All rows share one sampler, since a greedy row would put mlx-lm on its slow per-row path."""
    model, tokenizer, works = job.for_peers()
    from mlx_lm import batch_generate
    from mlx_lm.sample_utils import make_sampler

    sc.read_weights(model)
    sampler = make_sampler(sc.Settings.temperature, sc.Settings.top_p)
    # This compiles its kernels.
    batch_generate(model, tokenizer, [works[0].prompt] * 2, max_tokens=2, sampler=sampler)
    return model, tokenizer, works, sampler


def sort_free_sampler() -> Callable[[Any], Any]:
    """The product's own draw, which is the quickest with mlx-lm's distribution that we know of."""
    import mlx.core as mx

    draw, stream = sc.Draw(sc.Settings()), np.random.default_rng(0)
    return lambda logprobs: draw(logprobs, [stream] * len(logprobs))[0].astype(mx.uint32)


def batched(job: Job, batch_size: int, prefilled: bool, sort_free: bool = False) -> Timed:
    model, tokenizer, works, sampler = load_peer(job)
    from mlx_lm import batch_generate

    sampler = sort_free_sampler() if sort_free else sampler
    start = time.perf_counter()
    prompts, caches = [], []
    for prompt, limits in works:
        prompts += [prompt[-1:] if prefilled else prompt] * len(limits)
        if prefilled:
            caches += [sc.Batch(model, sc.Draw(sc.Settings())).prefill(prompt[:-1])] * len(limits)
    reply = batch_generate(
        model,
        tokenizer,
        prompts,
        prompt_caches=caches or None,
        max_tokens=[limit for work in works for limit in work.max_tokens],
        sampler=sampler,
        completion_batch_size=batch_size,
    )
    return reply.stats.generation_tokens, time.perf_counter() - start


def one_at_a_time(job: Job) -> Timed:
    model, _, works, sampler = load_peer(job)
    import mlx.core as mx
    from mlx_lm.generate import generate_step

    start, tokens = time.perf_counter(), 0
    for prompt, limits in works:
        tokens += len(list(generate_step(mx.array(prompt), model, max_tokens=limits[0], sampler=sampler)))
    return tokens, time.perf_counter() - start


def measure(contender: Callable[[], Timed]) -> tuple[int, float, float]:
    """Tokens, seconds and peak bytes. A Mac's GPU memory is not part of the resident size."""
    tokens, seconds = contender()
    import mlx.core as mx

    largest = max(
        resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    resident = largest * (1 if sys.platform == "darwin" else 1024)
    return tokens, seconds, max(resident, mx.get_peak_memory())


METHODS = ("cpu", "lone", "batch", "prefilled", "sort-free", "single")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch-size", type=int, help="the product's; by default it chooses")
    parser.add_argument("--peer-batch", nargs="*", type=int, default=[32, 64, 128])
    parser.add_argument("--against", nargs="*", choices=METHODS, default=METHODS, help="default: all")


def race(job: Job, args: argparse.Namespace, others: Mapping[str, Callable[[], Timed]]) -> str:
    contenders: dict[str, Callable[[], Timed]] = {}
    contenders |= {"self-consistency, GPU branches": partial(ours_as_on_a_gpu, job, args.batch_size)}
    if on_cpu() and "cpu" in args.against:
        contenders["self-consistency, CPU branches"] = partial(job.ours, args.batch_size)
    if "lone" in args.against:
        contenders["self-consistency, with no add-ons"] = partial(ours_alone, job, args.batch_size)
    for size in args.peer_batch:
        name = f"batch_generate, {size} rows"
        if "batch" in args.against:
            contenders[name] = partial(batched, job, size, prefilled=False)
        if "prefilled" in args.against:
            contenders[f"{name}, prefilled"] = partial(batched, job, size, prefilled=True)
        if "sort-free" in args.against:
            contenders[f"{name}, prefilled, sort-free"] = partial(
                batched, job, size, prefilled=True, sort_free=True
            )
    if "single" in args.against:
        contenders["one at a time"] = partial(one_at_a_time, job)
    rows, speeds = [], []
    for name, contender in {**contenders, **others}.items():
        # A process each, so that none inherits another's memory or the decoder's attention.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            tokens, seconds, peak = pool.submit(measure, contender).result()
        speeds.append(tokens / seconds)
        rows.append(
            [name, tokens, f"{speeds[-1]:.1f}", f"{speeds[0] / speeds[-1]:.2f}x", f"{peak / 1e9:.2f}"]
        )
        print(*rows[-1], file=sys.stderr)
    return sc.table(["Method", "Tokens", "Tokens/s", "Lead of the first", "Peak, GB"], rows)
