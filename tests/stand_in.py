"""A loopback stand-in for an OpenAI-compatible server, whose replies a test can script."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def reply(content, finish="stop", tokens=10, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish}
    return {"choices": [choice], "usage": {"completion_tokens": tokens}}


def by_seed(body):
    seed = body.get("seed", 0)
    return reply(f"考え {seed}\n#### {(18, 18, 3, 7)[seed % 4]}")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        with suppress(ConnectionError, json.JSONDecodeError):  # some tests kill the client
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.requests.append((self.path, self.headers, body))
            answer = self.server.respond(body)
            status, content = answer if isinstance(answer, tuple) else (200, answer)
            data = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *args):
        pass


class StandIn(ThreadingHTTPServer):
    """`respond` maps a request's body to a reply, or to (status, reply)."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.respond = [], by_seed

    @property
    def bodies(self):
        return [body for _, _, body in self.requests]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()
