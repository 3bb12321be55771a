"""Time the decoder against mlx-lm on the same work, with a real model.

uv run benchmarks/generation.py
"""

import argparse
import platform
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import llama_server
import racing

import self_consistency as sc

EXAMPLES = Path(__file__).parents[1] / "docs" / "eight-examples.txt"
SCENARIOS = {"short": (None, 128), "examples": (EXAMPLES, 128), "long": (None, 512)}
ROWS = 1 + sc.Plan.samples


class Job(NamedTuple):
    settings: sc.Settings
    problems: int

    def ours(self, batch_size: int | None) -> tuple[int, float]:
        """The whole of `run` after the model has loaded, cache writes included."""
        with tempfile.TemporaryDirectory() as folder:
            plan, runtime = sc.Plan(limit=self.problems), sc.Runtime(batch_size)
            run, _ = sc.generate(self.settings, plan, out=Path(folder, "run.jsonl"), runtime=runtime)
        return sum(c.tokens or 0 for c in run.completions.values()), run.seconds or 0

    def for_peers(self) -> tuple[Any, Any, list[racing.Work]]:
        model, tokenizer, _ = sc.load_model(self.settings)
        problems, answer_type = sc.load_problems(sc.BUNDLED_PROBLEMS)
        texts = sc.fill_prompts(self.settings, answer_type, problems[: self.problems])
        prompts = [sc.encode_prompt(tokenizer, text, self.settings) for text in texts]
        return (
            model,
            tokenizer,
            [racing.Work(prompt, [self.settings.max_tokens] * ROWS) for prompt in prompts],
        )


def float32_copy(model: str, folder: Path) -> str:
    """The GPU branches convert nothing, and a CPU is quick only in float32."""
    from mlx_lm import convert

    convert(model, str(folder), dtype="float32")
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scenario", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--problems", nargs="+", type=int, default=[6])
    parser.add_argument("--max-tokens", type=int, help="in place of the scenario's")
    parser.add_argument("--llama-server", type=Path, help="its binary, to race it too")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="the same model, in each precision")
    racing.add_arguments(parser)
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")
    print(f"{args.model} on {platform.platform()}")
    with tempfile.TemporaryDirectory() as folder:
        model = float32_copy(args.model, Path(folder, "model")) if racing.on_cpu() else args.model
        for scenario in args.scenario:
            path, max_tokens = SCENARIOS[scenario]
            prompt = sc.read_prompt(str(path)) if path else None
            settings = sc.Settings(model, prompt, max_tokens=args.max_tokens or max_tokens)
            for problems in args.problems:
                title = f"{scenario}: {problems} problems x {ROWS}, {settings.max_tokens} tokens"
                job = Job(settings, problems)
                servers = {
                    f"llama-server, {gguf.name}": partial(llama_server.timed, job, args.llama_server, gguf)
                    for gguf in args.gguf
                }
                print(f"\n{title}\n\n{racing.race(job, args, servers)}", flush=True)


if __name__ == "__main__":
    main()
