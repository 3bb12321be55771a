"""`--base-url`: drawing completions from an OpenAI-compatible server."""

from __future__ import annotations

import json
import math
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

from self_consistency import (
    DEFAULT_MODEL,
    FINISHES,
    SERVERS_OWN_MODEL,
    Analysis,
    Completion,
    Finished,
    Identity,
    Json,
    Pools,
    Request,
    Result,
    Run,
    Runtime,
    Settings,
    Tick,
    Until,
    UserError,
    chat,
    end_at_new_question,
    opened_thinking,
    question_label,
    quota,
    tell,
    versions,
    with_think_tags,
)
from self_consistency_addons.connection import GATEWAY_TIMEOUTS, Connection, public_url
from self_consistency_addons.dialects import SENT, Dialect, first_dialect, left_to_the_server

OWN_FIELDS = {"model", "messages", "prompt", "temperature", "top_p", "max_tokens", "n", "seed", "stream"}
REFUSALS = (400, 403, 413, 422, 451, 500, *GATEWAY_TIMEOUTS)  # statuses that one prompt can cause


class Filtered(Exception):
    """The server withheld a reply."""


def content_text(content: Any) -> str:
    """A message's content, which may be a list of parts."""
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list):
        return "".join(map(content_text, content))
    if content.get("type") in ("thinking", "reasoning"):
        return f"<think>{content_text(content.get(content['type']) or content.get('text'))}</think>"
    return content_text(content.get("text"))


def read_reply(reply: Any) -> Completion:
    """Raises LookupError, TypeError or AttributeError unless the reply is a completion."""
    choice = reply["choices"][0]
    if choice["finish_reason"] in ("content_filter", "refusal"):
        raise Filtered("its content filter withheld the reply")
    finish = FINISHES[choice["finish_reason"].lower()]
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    text = content_text(message.get("content"))
    if thinking := message.get("reasoning") or message.get("reasoning_content"):
        text = f"<think>{thinking}</think>{text}" if text else f"<think>{thinking}"
    tokens = (reply.get("usage") or {}).get("completion_tokens")
    given = choice.get("logprobs") or {}
    logprobs = given.get("token_logprobs") or [item["logprob"] for item in given.get("content") or ()]
    whole = logprobs and tokens and abs(len(logprobs) - tokens) <= 1  # with or without end-of-text
    logprob = min(0, sum(logprobs)) if whole and math.isfinite(sum(logprobs)) else None
    return Completion(text, None if tokens is None else int(tokens), logprob, finish)


class Served(NamedTuple):
    completion: Completion
    identity: Identity  # what the reply and its request show of the server


class Server:
    """One request for each completion, since servers ignore or cap `n`."""

    in_lockstep = False

    def __init__(
        self, settings: Settings, connection: Connection, prompts: Sequence[str], identity: Identity
    ) -> None:
        self.settings, self.connection, self.prompts = settings, connection, prompts
        self.batch_size = connection.size
        self.identity = dict(identity)
        self.refused: dict[int, Exception] = {}
        self.dialect: Dialect | None = None  # until a request has worked

    def describe(self, samples: int) -> Json:
        return {"versions": versions("openai"), "device": self.connection.url, "batch_size": self.batch_size}

    def doubt_about(self, run: Run) -> str | None:
        if SENT not in run.identity and (unset := left_to_the_server(run)):
            return f"it was drawn with the server's own {', '.join(unset)}, which are now turned off"
        return None

    def send(self, path: str, body: Json, max_tokens: int) -> tuple[Any, Dialect]:
        import openai

        settled = self.dialect
        dialect = settled or first_dialect(self.settings)
        while True:
            try:
                return self.connection.post(
                    path, body | dialect.off | {dialect.limit_field: max_tokens}
                ), dialect
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if settled or not (other := dialect.after(error.response.text, "messages" in body)):
                    raise
                dialect = other

    def post(self, path: str, body: Json, max_tokens: int) -> Served:
        for _ in range(3):  # the client retries failed requests, but not unusable replies
            reply, dialect = self.send(path, body, max_tokens)
            self.dialect = dialect
            with suppress(LookupError, TypeError, AttributeError):
                completion, sent = read_reply(reply), dialect.off
                if reply.get("system_fingerprint") == "fp_ollama":  # which ignores the fields that it lacks
                    sent = {}
                    if self.settings.raw:
                        raise UserError("Ollama always applies the chat template, so --raw cannot work")
                identity = {SENT: json.dumps(sent, sort_keys=True)}
                return Served(
                    completion,
                    identity | ({"served name": str(reply["model"])} if reply.get("model") else {}),
                )
        raise UserError(f"its reply is not a finished completion: {reply}")

    def body(self, request: Request) -> Json:
        settings = self.settings
        body: Json = {"temperature": 0 if request.sample is None else settings.temperature}
        body |= {name: value for name, value in (settings.extra or {}).items() if value is not None}
        if settings.model != SERVERS_OWN_MODEL:  # mlx_lm.server loads whichever model a request names
            body["model"] = settings.model
        if request.sample is not None:
            body["top_p"] = settings.top_p
            body |= {name: value for name in ("top_k", "min_p") if (value := getattr(settings, name))}
        if settings.send_seeds:
            body["seed"] = int(request.random(settings.seed).integers(2**31))
        if settings.chat_template_config:
            body["chat_template_kwargs"] = settings.chat_template_config
        return body

    def complete(self, request: Request, max_tokens: int) -> Served:
        prompt, body = self.prompts[request.problem], self.body(request)
        if not self.settings.raw:
            body["messages"] = chat(prompt, self.settings)
            return self.post("/chat/completions", body, max_tokens)
        stops = sorted({"\n" + question_label(self.settings), "\nQ:"})
        reply, identity = self.post("/completions", {"stop": stops} | body | {"prompt": prompt}, max_tokens)
        text = opened_thinking(prompt) + reply.text
        tokens_left = max_tokens - (reply.tokens or 0)
        still_thinking = "<think>" in with_think_tags(text).rpartition("</think>")[2]
        if reply.finish == "stop" and still_thinking and tokens_left > 0:  # go on, and find the end here
            rest, identity = self.post("/completions", body | {"prompt": prompt + reply.text}, tokens_left)
            tokens = reply.tokens and reply.tokens + (rest.tokens or 0)
            text, reply = text + rest.text, Completion("", tokens, None, rest.finish)
        return Served(end_at_new_question(reply._replace(text=text), self.settings), identity)

    def checked(self, reply: Served | Exception) -> Completion | Exception:
        """Every reply must come from the same model, asked in the same way."""
        if isinstance(reply, Exception):
            return reply
        for part, value in reply.identity.items():
            if (first := self.identity.setdefault(part, value)) != value:
                return UserError(f"its {part} is now {value}, not {first}")
        return reply.completion

    def generate(self, queue: deque[Request], tick: Tick, until: Until | None = None) -> Finished:
        replies: SimpleQueue[tuple[Request, Served | Exception]] = SimpleQueue()

        def fetch(request: Request) -> None:
            try:
                replies.put((request, self.complete(request, self.settings.max_tokens)))
            except Exception as error:
                replies.put((request, error))

        in_flight, failure = 0, None
        while in_flight or (queue and not failure):  # after a failure, keep what is under way
            if queue and not failure and in_flight < self.batch_size:
                if (request := queue.popleft()).problem not in self.refused:
                    # Daemon threads, unlike a pool's, do not hold up Ctrl-C until their reply comes.
                    threading.Thread(target=fetch, args=[request], daemon=True).start()
                    in_flight += 1
                continue
            request, served = replies.get()
            in_flight -= 1
            if isinstance(reply := self.checked(served), Completion):
                tick(reply.tokens or 0)
                yield request, reply
                if until and until(request, reply):
                    return
            elif not (isinstance(reply, Filtered) or getattr(reply, "status_code", 0) in REFUSALS):
                failure = failure or reply
            elif request.problem not in self.refused:
                self.refused[request.problem] = reply
                tell(f"\nThe server refused problem {request.problem}: {self.connection.cause(reply)}")
        if not failure and len(self.refused) == len(self.prompts):
            failure = self.refused[0]
        if failure:
            raise UserError(
                f"a request to {self.connection.url} failed: {self.connection.cause(failure)}\n"
                "Check the server and --model, then run the same command to go on."
            )


class ServedModel:
    """The `Source` for --base-url."""

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        if settings.adapter_path:
            raise UserError(
                "most servers ignore --adapter-path. Give it to mlx_lm.server when you start that, and "
                "leave out --model here. On vLLM or SGLang, serve the adapter and name it with --model"
            )
        if runtime.retime:
            raise UserError("--retime times a local model, so it does nothing with --base-url")
        if clash := sorted(OWN_FIELDS & set(settings.extra or ())):
            raise UserError(f"--extra cannot set {', '.join(clash)}: the experiment controls that")
        self.url, self.runtime = settings.base_url or "", runtime
        self.settings = replace(settings, base_url=public_url(self.url))
        is_named = settings.model != SERVERS_OWN_MODEL
        self.name = Path(settings.model).name if is_named else urlsplit(public_url(self.url)).netloc
        self.probed: Identity | None = None

    def is_named_by(self, settings: Settings) -> bool:
        return settings.model == self.settings.model

    def identify(self, run: Run) -> Identity:
        """What answers now, for the price of one token. Empty if nothing does."""
        if run.identity and self.probed is None:
            server = Server(self.settings, Connection(self.url, self.runtime), ["1 + 1 ="], {})
            server.connection.be_impatient()
            try:
                server.checked(server.complete(Request(0, None), max_tokens=1))
            except Exception:  # a finished run needs no server, and any other will meet the fault again
                tell(f"warning: could not ask {server.connection.url} which model it serves")
            self.probed = server.identity
        return self.probed or {}

    def open(self, settings: Settings, prompts: Sequence[str], run: Run) -> Server:
        identity = run.identity | (self.probed or {})
        return Server(settings, Connection(self.url, self.runtime), prompts, identity)


def add_figures(result: Result, pools: Pools, analysis: Analysis) -> None:
    run, settings = pools.run, cast(Settings, pools.run.settings)
    name = run.identity.get("served name", settings.model)
    # A cache that does not record what was sent had the default model's name in place of none.
    is_unnamed = name == SERVERS_OWN_MODEL or (name == DEFAULT_MODEL and SENT not in run.identity)
    result["model"] = f"the model at {settings.base_url}" if is_unnamed else name
    if result["settings"] and SENT in run.identity:
        result["settings"]["sent"] = json.loads(run.identity[SENT])
    if unset := left_to_the_server(run):
        result["notes"].append(f"The server may have added its own {', '.join(unset)} to the settings below.")
    if refused := sorted(set(run.refused) & set(quota(run, pools.plan).problems) - set(pools.ids)):
        result["notes"].append(f"The server refused these problems: {', '.join(map(str, refused))}.")
