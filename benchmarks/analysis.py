"""Time `analyze` as a whole process, on made-up caches of several shapes.

uv run benchmarks/analysis.py
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

import self_consistency as sc

SHAPES = [(150, 20), (1319, 40), (2638, 40), (150, 250), (150, 500), (150, 1000)]
STEP = "Next we find the cost of {} boxes at ${} each, and add it to the running total.\n"


def write_cache(path: Path, problems: int, samples: int) -> None:
    """Replies of about 750 characters; one in five has no marker, so it is the slow kind to read."""
    chance = random.Random(0)
    with path.open("w+b") as file:
        writer = sc.CacheWriter(file, path, sc.Settings(), "number")
        questions = [sc.Problem(f"Question {index}", "1") for index in range(problems)]
        writer.begin(questions, sc.Plan(samples, problems), {})
        for problem in range(problems):
            for sample in [None, *range(samples)]:
                text = "".join(STEP.format(*chance.sample(range(99), 2)) for _ in range(9))
                text += "#### " if chance.random() < 0.8 else "So she pays $"
                text += str(1 if chance.random() < 0.4 else chance.randrange(1000))
                writer.add(sc.Request(problem, sample), sc.Completion(text, 200, -chance.uniform(20, 90)), {})


def measure(problems: int, samples: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache.jsonl")
        write_cache(path, problems, samples)
        silence = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        command = [sys.executable, sc.__file__, "analyze", str(path)]
        start = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ, file_actions=silence), 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit("analyze failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [f"{problems:,} x {samples:,}", f"{seconds:.2f}", f"{peak / 1e6:.0f}"]


if __name__ == "__main__":
    print(sc.table(["Problems x samples", "Seconds", "Peak, MB"], [measure(*shape) for shape in SHAPES]))
