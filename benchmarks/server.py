"""Check that `run --base-url` keeps a server as busy as a plain concurrent loop does.

uv run --extra server benchmarks/server.py http://localhost:8080/v1 MODEL
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

import self_consistency as sc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--problems", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()
    settings = sc.Settings(args.model, max_tokens=args.max_tokens, base_url=args.url)
    with tempfile.TemporaryDirectory() as folder:
        plan, runtime = sc.Plan(limit=args.problems), sc.Runtime(args.batch_size)
        for name in ("warm-up", "timed"):  # or only the second contender would find its prompts cached
            run, _ = sc.generate(settings, plan, out=Path(folder, name), runtime=runtime)
    ours = sum(completion.tokens or 0 for completion in run.completions.values()) / (run.seconds or 0)

    client, prompts = (
        openai.OpenAI(base_url=args.url, api_key="none"),
        sc.fill_prompts(settings, "number", run.problems),
    )

    def fetch(request: sc.Request) -> int:
        reply = client.chat.completions.create(
            model=args.model,
            messages=[{"role": "user", "content": prompts[request.problem]}],
            max_tokens=args.max_tokens,
            temperature=0 if request.sample is None else settings.temperature,
            top_p=settings.top_p,
        )
        return reply.usage.completion_tokens if reply.usage else 0

    requests = sorted(run.completions, key=lambda request: request.problem)
    start = time.perf_counter()
    with ThreadPoolExecutor(args.batch_size) as pool:
        plain = sum(pool.map(fetch, requests)) / (time.perf_counter() - start)
    print(f"self-consistency {ours:.1f} tokens/s, plain loop {plain:.1f} tokens/s: {ours / plain:.2f}x")


if __name__ == "__main__":
    main()
