"""Starts a server of OpenAI's API on this machine, and times its streamed answers."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

OURS = sys.executable, "-m", "faithsum_fast", "serve"
CHAT = "/v1/chat/completions"


class Streamed(NamedTuple):
    first_seconds: float  # until the first text
    events: list[dict[str, Any]]


@contextmanager
def started(command: Sequence[object], log: IO[str] | None = None) -> Iterator[httpx.Client]:
    """Adds `--port` to the command, and waits until `/health` says that it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
    with subprocess.Popen([*map(str, command), "--port", str(port)], stderr=log) as server, client:
        try:
            while not _is_ready(client):
                if server.poll() is not None:
                    raise RuntimeError(f"{command[0]} ended with status {server.returncode}")
                time.sleep(0.2)
            yield client
        finally:
            server.terminate()


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def gauges(client: httpx.Client) -> dict[str, float]:
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {each.name + each.labels.get("state", ""): each.value for family in families for each in family.samples}


def streamed(client: httpx.Client, path: str, body: Mapping[str, Any]) -> Streamed:
    start, first, events = time.perf_counter(), None, []
    with client.stream("POST", path, json={**body, "stream": True}) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                events.append(event := json.loads(line.removeprefix("data: ")))
                if event.get("error"):
                    raise RuntimeError(event["error"])
                if first is None and (event.get("text") or content_of(event)):
                    first = time.perf_counter() - start
    return Streamed(time.perf_counter() - start if first is None else first, events)


def content_of(chunk: Mapping[str, Any]) -> str:
    return "".join(choice["delta"].get("content") or "" for choice in chunk.get("choices", ()))
