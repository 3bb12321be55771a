"""Check the Cost table's waits against real `ask` runs.

uv run benchmarks/waiting.py
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import generation
import racing

import self_consistency as sc

SIZES = (1, 5, 20)


def seconds_to_ask(question: str, settings: sc.Settings, samples: int) -> float:
    """From when the model has loaded."""
    generate, starts = sc.Decoder.generate, []

    def timed(*args: object) -> sc.Finished:
        starts.append(time.perf_counter())
        return generate(*args)  # type: ignore[arg-type]

    with patch.object(sc.Decoder, "generate", timed):
        sc.ask(question, settings, sc.Plan(samples), "number")
    return time.perf_counter() - starts[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--problems", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = generation.float32_copy(args.model, Path(folder, "model")) if racing.on_cpu() else args.model
        racing.take_gpu_branches()
        settings = sc.Settings(model, max_tokens=args.max_tokens)
        run, _ = sc.generate(settings, sc.Plan(limit=args.problems), out=Path(folder, "run.jsonl"))
        cost, rows = sc.analyze(run)["cost"] or {}, []
        for n in SIZES:
            # Other seeds than the run's, and several where one sample's length would decide the result.
            seeds = [
                sc.Settings(model, max_tokens=args.max_tokens, seed=1 + i) for i in range(max(1, 4 // n))
            ]
            waits = [seconds_to_ask(problem.question, seed, n) for problem in run.problems for seed in seeds]
            real, predicted = sum(waits) / len(waits), cost[str(n)]["wait_seconds"] or 0
            rows.append([n, len(waits), f"{predicted:.2f}", f"{real:.2f}", f"{predicted / real - 1:+.1%}"])
    print(sc.table(["N", "Runs of ask", "Cost table, s", "Real, s", "Error"], rows))


if __name__ == "__main__":
    main()
