"""An HTTP connection to an OpenAI-compatible server, which keeps its secrets to itself."""

from __future__ import annotations

import ipaddress
import os
import re
import resource
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from self_consistency import Json, Runtime, UserError, clip
from self_consistency_addons.extras import require_extra

RETRIES = 5  # for a request that fails; the client backs off between them
GATEWAY_TIMEOUTS = (408, 504, 524)


def public_url(url: str) -> str:
    """The address without the parts that can hold a secret."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise UserError("--base-url must look like http://localhost:8080/v1")


def is_this_machine(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def connections_allowed(wanted: int) -> int:
    """Each is an open file, of which macOS allows 256 until asked for more."""
    spare = 64
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted + spare:
        soft = wanted + spare if hard < 0 else min(hard, wanted + spare)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        return max(1, soft - spare)
    return wanted


def read_key(variable: str) -> str:
    if not re.fullmatch("[!-~]+", key := os.environ.get(variable, "").strip()):
        raise UserError("--api-key-env must be the name of an environment variable that holds a key")
    return key


class Connection:
    def __init__(self, url: str, runtime: Runtime) -> None:
        require_extra("--base-url", "openai", "server")
        import httpx2
        import openai

        self.url, self.size = public_url(url), connections_allowed(runtime.batch_size or 16)
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query))
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        authorization = ""
        if runtime.api_key_env:
            authorization = f"Bearer {read_key(runtime.api_key_env)}"
        elif user:
            signed = next(httpx2.BasicAuth(user, password).auth_flow(httpx2.Request("GET", self.url)))
            authorization = signed.headers["authorization"]
        self.secrets = {authorization.partition(" ")[2], password or user, *query.values()} - {""}

        def keep_slow_replies(response: httpx2.Response) -> None:
            """Drawing a slow reply again would favour short ones."""
            if response.status_code in GATEWAY_TIMEOUTS and not runtime.timeout:
                response.headers["x-should-retry"] = "false"

        limits = httpx2.Limits(max_connections=self.size)
        direct = httpx2.HTTPTransport(limits=limits) if is_this_machine(url) else None  # which takes no proxy
        hooks = {"response": [keep_slow_replies]}
        self.client = openai.OpenAI(
            base_url=self.url,
            api_key="unused",
            default_query=query,
            timeout=httpx2.Timeout(runtime.timeout, connect=30),
            max_retries=RETRIES,
            http_client=openai.DefaultHttpxClient(limits=limits, transport=direct, event_hooks=hooks),
        )
        # The client fills headers from OPENAI_* variables, whatever the address. Send none of them.
        self.headers: Json = {name.lower(): openai.Omit() for name in self.client.default_headers}
        self.headers |= {"accept": "application/json", "content-type": "application/json"}
        self.headers["authorization"] = authorization or openai.Omit()

    def be_impatient(self) -> None:
        self.client = self.client.with_options(max_retries=0, timeout=120)

    def post(self, path: str, body: Json) -> Any:
        return self.client.post(path, body=body, cast_to=object, options={"headers": self.headers})

    def cause(self, failure: Exception) -> str:
        cause = f"{failure} {getattr(failure, 'body', None) or failure.__cause__ or ''}"
        for secret in sorted(self.secrets, key=len, reverse=True):
            cause = cause.replace(secret, "***")
        return clip(cause.strip(), 500)
