import importlib
import json
import os
import resource
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from stand_in import StandIn, by_seed, reply
from tiny_models import save_lora

import self_consistency as sc

ONE = ["--limit", 1, "--samples", 1, "--batch-size", 1]


def stored():
    return sc.load("cache.jsonl").completions


def test_requests_carry_the_experiment(cli, server):
    cli(
        "run",
        "--base-url",
        server.url,
        "--model",
        "m",
        *ONE,
        "--top-k",
        40,
        "--extra",
        '{"min_p": 0}',
        "--out",
        "c",
    )
    common = {"model": "m", "max_tokens": 1024, "min_p": 0, "messages": server.bodies[0]["messages"]}
    common |= {"repetition_penalty": 1, "repeat_penalty": 1}
    assert server.bodies == [
        common | {"temperature": 0},
        common | {"temperature": 0.7, "top_p": 0.95, "top_k": 40},
    ]
    assert sc.load("c").settings.extra == {"min_p": 0}
    assert "cannot set n" in cli("run", "--base-url", server.url, "--extra", '{"n": 4}').error


def test_concurrency_is_full_and_bounded(cli, run_args, server):
    full, slots = threading.Barrier(5), threading.Semaphore(5)

    def respond(body):
        if not slots.acquire(blocking=False):
            return 400, {}
        full.wait(30)
        slots.release()
        return by_seed(body)

    server.respond = respond
    assert cli(*run_args, "--batch-size", 5).status == 0
    assert len({body["seed"] for body in server.bodies}) == len(server.bodies) == 15


@pytest.mark.parametrize(
    "fault", [(429, {}), (503, {}), {"choices": []}, reply("#### 1", finish="abort"), "slow"]
)
def test_a_passing_fault_is_retried(cli, run_args, server, fault):
    def respond(body):
        if len(server.requests) > 1:
            return reply("#### 18")
        return time.sleep(2) if fault == "slow" else fault

    server.respond = respond
    assert cli(*run_args, *ONE, "--timeout", 0.5).status == 0
    assert [completion.text for completion in stored().values()] == ["#### 18"] * 2


@pytest.mark.parametrize("fault", [(503, {"error": "busy"}), (401, {"error": "busy"}), {"error": "busy"}])
def test_a_lasting_fault_stops_the_run_and_keeps_what_finished(cli, run_args, server, fault):
    server.respond = lambda body: by_seed(body) if len(server.requests) <= 6 else fault
    assert "busy" in cli(*run_args, "--batch-size", 1).error
    assert len(stored()) == 6
    server.respond = by_seed
    assert cli(*run_args).status == 0 and len(stored()) == 15


@pytest.mark.parametrize(
    "sent, text, answer",
    [
        (reply(None), "", None),
        (reply("#### 5", "eos"), "#### 5", "5"),
        (reply([{"type": "text", "text": "#### "}, {"type": "text", "text": "5"}]), "#### 5", "5"),
        (reply([{"type": "thinking", "thinking": [{"text": "#### 4"}]}]), "<think>#### 4</think>", None),
        (reply(None, "length", reasoning="The answer is 4."), "<think>The answer is 4.", None),
        (reply("#### 5", reasoning_content="Is it 4?"), "<think>Is it 4?</think>#### 5", "5"),
    ],
)
def test_null_content_and_reasoning_fields(cli, run_args, server, sent, text, answer):
    server.respond = lambda body: sent
    assert cli(*run_args, *ONE, "--json").json["per_problem"][0]["answers"] == [answer]
    assert stored()[0, 0].text == text


@pytest.mark.parametrize("flags", [[], ["--early-stop", 0.9]])
@pytest.mark.parametrize("refusal", [(400, {"error": "too long"}), reply(None, "content_filter"), (504, {})])
def test_a_refused_problem_is_named_and_the_rest_finish(cli, run_args, server, refusal, flags):
    server.respond = lambda body: refusal if "Janet" in json.dumps(body) else by_seed(body)
    for _ in range(2):
        outcome = cli(*run_args, *flags, "--batch-size", 1, "--json")
        assert "refused problem 0" in outcome.err
    assert sum("Janet" in json.dumps(body) for body in server.bodies) == 2  # and none is drawn again unasked
    for result in (outcome.json, cli("analyze", "cache.jsonl", "--json").json):
        assert (result["problems"], result["unfinished"]) == (2, 1)
        assert "refused these problems: 0." in result["notes"][1]
    server.respond = by_seed
    assert cli(*run_args, *flags, "--json").json["notes"] == []


def test_a_server_that_refuses_everything_is_an_error(cli, run_args, server):
    server.respond = lambda body: (400, {"error": "no such model"})
    assert "no such model" in cli(*run_args).error


def test_by_default_a_slow_reply_is_awaited_and_not_drawn_again(cli, run_args, server, monkeypatch):
    import httpx2

    short = httpx2.Timeout(0.05)  # in place of the client's own ten minutes
    monkeypatch.setattr(importlib.import_module("openai._base_client"), "DEFAULT_TIMEOUT", short)
    server.respond = lambda body: time.sleep(0.4) or by_seed(body)
    assert cli(*run_args, *ONE).status == 0 and len(server.requests) == len(stored()) == 2


def test_a_server_that_wants_max_completion_tokens(cli, run_args, server):
    complaint = 400, {"error": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}
    server.respond = lambda body: complaint if "max_tokens" in body else by_seed(body)
    assert cli(*run_args, "--json").json["problems"] == 3
    assert sum(body.get("max_completion_tokens") == 1024 for body in server.bodies) == 15


@pytest.mark.parametrize(
    "other, answer",
    [(reply("Hmm.</think>#### 5"), None), (reply("So", "length"), None), (reply("#### 5"), "4")],
)
def test_a_cut_off_reply_votes_only_if_the_template_opens_no_thinking(cli, run_args, server, other, answer):
    server.respond = lambda body: (
        reply("The answer is 4. But wait", "length") if body["temperature"] else other
    )
    assert cli(*run_args, *ONE, "--json").json["per_problem"][0]["answers"] == [answer]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_request_to_this_machine_takes_no_proxy(cli, run_args, server, monkeypatch, host):
    with StandIn() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert cli(*run_args, *ONE, "--base-url", server.url.replace("127.0.0.1", host)).status == 0
    assert len(server.requests) == 2 and not proxy.requests


@pytest.mark.parametrize("may_raise", [True, False])
def test_a_large_batch_works_with_few_open_files(run_args, server, may_raise):
    def limit():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (80, hard if may_raise else 80))

    full = threading.Barrier(100 if may_raise else 10)
    server.respond = lambda body: full.wait(60) >= 0 and by_seed(body)
    sizes = ["--limit", "1", "--samples", "99", "--batch-size", "100"]
    subprocess.run([sys.executable, sc.__file__, *run_args, *sizes], preexec_fn=limit, check=True)
    assert len(stored()) == len(server.requests) == 100


def test_raw_requests_stop_at_a_new_question_but_not_inside_think(cli, run_args, server):
    whole = "<think>Hmm.\nQ: four?</think>The answer is 5.\nQ: next"

    def respond(body):
        rest = whole[len(body["prompt"].rpartition("\nA:")[2]) :]
        text = rest.partition(body["stop"][0])[0] if "stop" in body else rest
        return {"choices": [{"text": text, "finish_reason": "stop"}], "usage": {"completion_tokens": 4}}

    server.respond = respond
    cli(*run_args, *ONE, "--raw")
    assert {path for path, _, _ in server.requests} == {"/v1/completions"}
    assert stored()[0, 0] == (whole.removesuffix("\nQ: next"), 8, None, "stop")


def test_nothing_from_the_environment_is_sent_unasked(cli, run_args, server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "hunter2")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: hunter2\nAuthorization: hunter2")
    assert cli(*run_args, *ONE).status == 0
    assert not any(
        "hunter2" in str(headers) or "Authorization" in headers for _, headers, _ in server.requests
    )


@pytest.mark.parametrize("way", ["key", "password", "query"])
def test_secrets_reach_the_server_and_nothing_else(cli, run_args, server, monkeypatch, way):
    monkeypatch.setenv("MY_KEY", "hunter2")
    flags, sent = {
        "key": (["--api-key-env", "MY_KEY"], "Bearer hunter2"),
        "password": (["--base-url", server.url.replace("//", "//me:hunter2@")], "Basic bWU6aHVudGVyMg=="),
        "query": (["--base-url", server.url + "?key=hunter2"], "/v1/chat/completions?key=hunter2"),
    }[way]
    server.respond = lambda body: (401, {"error": f"{sent} hunter2"})
    seen = cli(*run_args, *ONE, *flags).error + Path("cache.jsonl").read_text()
    path, headers, _ = server.requests[0]
    assert sent in (path, headers["Authorization"])
    assert "401" in seen and "hunter2" not in seen and "bWU6" not in seen


def test_a_key_typed_in_the_wrong_place_is_not_echoed(cli, run_args):
    for flags in (["--api-key-env", "hunter2"], ["--api-key", "hunter2"], ["--base-url", "me:hunter2@host"]):
        assert "hunter2" not in cli(*run_args, *flags).error


def test_a_real_mlx_lm_server_agrees_with_the_decoder(cli, tiny):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlx_lm", "server", "--model", tiny(), "--port", str(port)]
    command += ["--adapter-path", "lora", "--top-k", "1"]  # which would make every sample the same
    save_lora(tiny(), "lora", seed=0)
    run = ["run", "--limit", 2, "--samples", 4, "--max-tokens", 12]
    with open("server.log", "w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while "Starting httpd" not in Path("server.log").read_text():
                assert process.poll() is None, Path("server.log").read_text()
                time.sleep(0.05)
            flags = ["--base-url", f"http://127.0.0.1:{port}/v1", "--extra", '{"logprobs": true}']
            assert cli(*run, *flags, "--out", "cache.jsonl", "--json").json["identical"] == 0
        finally:
            process.kill()
    cli(*run, "--model", tiny(), "--adapter-path", "lora", "--out", "local.jsonl")
    for problem in range(2):
        served, local = stored()[problem, None], sc.load("local.jsonl").completions[problem, None]
        assert (served.text.strip(), served.tokens, served.finish) == (
            local.text.strip(),
            local.tokens,
            local.finish,
        )
        assert served.logprob == pytest.approx(local.logprob, abs=1e-2)


def test_a_server_that_changes_its_model_in_mid_run(cli, run_args, server):
    server.respond = lambda body: by_seed(body) | {"model": "first" if len(server.requests) < 7 else "second"}
    assert "second, not first" in cli(*run_args, "--batch-size", 1).error
    assert len(sc.load("cache.jsonl").completions) == 6


def test_a_server_that_changes_its_model(cli, server):
    run = ["run", "--base-url", server.url, "--limit", 2, "--samples", 2, "--json"]
    server.respond = lambda body: by_seed(body) | {"model": "first"}
    first = cli(*run).json
    assert first["model"] == "first" and "Qwen" not in first["file"]
    assert cli(*run).json == first
    server.respond = lambda body: by_seed(body) | {"model": "second"}
    assert cli(*run).json["model"] == "second" and len(os.listdir("results")) == 2
    assert '"first" in the cache, "second" now' in cli(*run, "--out", first["file"]).error
    server.respond = lambda body: (503, {})
    assert cli(*run, "--out", first["file"]).json == first  # a finished run needs no server


def test_a_server_with_no_model_named_is_not_titled_as_the_default(cli, run_args, server):
    server.respond = lambda body: by_seed(body) | {"model": body.get("model", "default_model")}
    assert cli(*run_args).out.startswith(f"# the model at {server.url}\n")
    assert not any("model" in body for body in server.bodies)
    assert cli(*run_args, "--model", sc.DEFAULT_MODEL, "--out", "b").out.startswith(f"# {sc.DEFAULT_MODEL}\n")


def test_a_server_gets_them_and_the_cache_records_them(cli, run_args, server):
    flags = ["--system-prompt", "Be brief.", "--chat-template-config", '{"enable_thinking": false}']
    settings = cli(*run_args, *flags, "--min-p", 0.1, "--batch-size", 1, "--json").json["settings"]
    body = server.bodies[1]
    assert body["messages"][0] == {"role": "system", "content": settings["system_prompt"]}
    assert body["chat_template_kwargs"] == settings["chat_template_config"] == {"enable_thinking": False}
    assert body["min_p"] == settings["min_p"] == 0.1
    assert "--min-p: 0.1 in the cache, 0.0 now" in cli(*run_args, *flags).error


@pytest.mark.parametrize("flags", [["--adapter-path", "lora"], ["--system-prompt", "Hi", "--raw"]])
def test_a_flag_that_would_be_ignored_is_refused(cli, run_args, server, flags):
    assert flags[0] in cli(*run_args, *flags).error and not server.requests


def test_without_mlx_a_server_works_and_a_local_run_says_why_not(run_args):
    blocked = "import sys; sys.modules.update(mlx=None, mlx_lm=None)\n"
    command = [sys.executable, "-c", blocked + "import self_consistency as sc; sys.exit(sc.main())"]
    assert "maj@4" in subprocess.check_output([*command, *run_args], text=True)
    error = subprocess.run([*command, "run"], capture_output=True, text=True).stderr
    assert "Apple Silicon" in error and "--base-url" in error and "Traceback" not in error
