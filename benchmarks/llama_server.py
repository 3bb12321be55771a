"""llama-server as a peer: a slot for each row, and one request with `n` for each problem."""

import json
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib import request

import racing

import self_consistency as sc

SAMPLING = {"temperature": sc.Settings.temperature, "top_p": sc.Settings.top_p, "top_k": 0, "min_p": 0}


def call(url: str, body: sc.Json | None = None) -> Any:
    direct = request.build_opener(request.ProxyHandler({}))
    data = json.dumps(body).encode() if body else None
    return json.load(direct.open(request.Request(url, data, {"Content-Type": "application/json"})))


def wait_until_loaded(url: str, server: subprocess.Popen[bytes]) -> None:
    for _ in range(3000):
        if server.poll() is not None:
            break
        with suppress(OSError):  # it answers 503 while it loads
            call(f"{url}/health")
            return
        time.sleep(0.1)
    raise RuntimeError(f"llama-server did not start: {server.args!r}")


def timed(job: racing.Job, binary: Path, model: Path) -> racing.Timed:
    """It gets the same prompts, as tokens."""
    _, _, works = job.for_peers()
    slots = sum(len(work.max_tokens) for work in works)
    context = slots * max(len(work.prompt) + max(work.max_tokens) + 1 for work in works)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def complete(work: racing.Work) -> int:
        body = {"prompt": work.prompt, "n": len(work.max_tokens), "n_predict": work.max_tokens[0], **SAMPLING}
        return sum(reply["tokens_predicted"] for reply in call(f"{url}/completion", body))

    command = [binary, "-m", model, "--host", "127.0.0.1", "--port", port, "-np", slots, "-c", context]
    if racing.on_cpu():
        command += ["-t", os.cpu_count()]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_until_loaded(url, server)
            start = time.perf_counter()
            with ThreadPoolExecutor(len(works)) as pool:
                return sum(pool.map(complete, works)), time.perf_counter() - start
        finally:
            server.kill()
