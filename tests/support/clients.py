"""Clients of the HTTP protocol, and a server for them, as tests and benchmarks use them."""

import contextlib
import http.client
import json
import re
import threading
from pathlib import Path

import msgspec

from repertory.client import Client, RunEnded
from tests.support.launch import Command


class Raw:
    """Sends exactly what it is given, on one connection."""

    def __init__(self, url):
        self.connection = http.client.HTTPConnection(url.partition("//")[2], timeout=30)

    def send(self, method, path, body=None, **headers):
        self.connection.request(
            method, path, body, {key.replace("_", "-"): value for key, value in headers.items()}
        )
        response = self.connection.getresponse()
        return response.status, response.read()

    def post(self, call, body=None, **fields):
        """Returns the answer to JSON, which has its `status` only if it is a refusal."""
        data = (
            body
            if isinstance(body, bytes)
            else json.dumps(fields if body is None else body, default=lambda each: each.tolist())
        )
        status, answer = self.send("POST", f"/v1/{call}", data)
        answer = json.loads(answer)
        assert answer.get("status", 200) == status
        return answer

    def packed(self, call, body):
        data = body if isinstance(body, bytes) else msgspec.msgpack.encode(body)
        return msgspec.msgpack.decode(
            self.send("POST", f"/v1/{call}", data, Content_Type="application/msgpack")[1]
        )

    def get(self, path):
        return json.loads(self.send("GET", path)[1])

    def figure(self, name):
        found = re.search(
            rf"^repertory_{re.escape(name)} (\S+)", self.send("GET", "/metrics")[1].decode(), re.MULTILINE
        )
        return float(found[1]) if found else 0

    def close(self):
        self.connection.close()


class Served(Command):
    """`repertory serve` on a free port."""

    def __init__(self, path, *arguments, prefix=()):
        super().__init__(Path(path).parent, "__main__", "serve", path, "--port", 0, *arguments, prefix=prefix)

    @property
    def url(self):
        return self.until(lambda: re.search(r"serving .* at (\S+)\n", self.output))[1]


def url_of(run):
    """That of a `Launch` with `env.external`."""
    run.until((run.run_dir / "url").exists)
    return (run.run_dir / "url").read_text()


def play(client, env, **options):
    """Plays one episode of a Gymnasium environment, and returns its length."""
    (observation, info), reward, length = env.reset(), None, 0
    with client.start(**options) as episode:
        while True:
            action = episode.act(observation, reward, mask=info.get("action_mask"))
            observation, reward, terminated, truncated, info = env.step(action)
            length += 1
            if terminated or truncated:
                episode.end(observation, reward, truncated=not terminated)
                return length


@contextlib.contextmanager
def playing(url, *episodes, client=Client):
    """Calls each function with a client of its own, over and over on a thread, until the block or the run ends."""
    stop, errors = threading.Event(), []

    def repeat(episode):
        try:
            with contextlib.suppress(RunEnded), contextlib.closing(client(url, patience=30)) as own:
                while not stop.is_set():
                    episode(own)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=repeat, args=(each,), daemon=True) for each in episodes]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
