import json
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx

from faithsum_fast.server.config import Access, Limits, ModelChoice
from faithsum_fast.server.metrics import Metrics
from faithsum_fast.server.running import listen, server_for
from faithsum_fast.server.service import Service

HELLO = [{"role": "user", "content": "Hello"}]


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.005)


@contextmanager
def serving(model, access=None, limits=None, load=True, **choice):
    """A real server on a free port of this machine, in a thread."""
    service = Service(ModelChoice(str(model), "float32", "cpu", **choice), limits or Limits(), Metrics())
    server, loaded = server_for(service, access or Access()), threading.Event()

    def start():
        service.start(loaded.set)
        loaded.wait()
        assert service.failure is None

    with listen("127.0.0.1", 0, False) as listener:
        url, thread = (
            f"http://127.0.0.1:{listener.getsockname()[1]}",
            threading.Thread(target=server.run, args=([listener],)),
        )
        thread.start()
        try:
            if load:
                start()
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                yield SimpleNamespace(url=url, http=http, service=service, start=start, address=listener.getsockname())
        finally:
            server.should_exit = True
            thread.join()
            service.stop()


@contextmanager
def paused(server):
    """The engine takes a step only for each `release` of what this yields. `waiting` counts the steps that began."""
    gate, engine = threading.Semaphore(0), server.service.engine
    gate.waiting = 0

    def wait(_):
        gate.waiting += 1
        gate.acquire()

    engine.before_step = wait
    try:
        yield gate
    finally:
        engine.before_step = None
        gate.release()


def metric(server, name, **labels):
    return server.service.metrics.registry.get_sample_value(f"faithsum_{name}", labels)


def is_idle(server):
    return metric(server, "requests_in_flight") == metric(server, "cache_slots", state="held") == 0


def events_of(response):
    assert response.status_code == 200, response.text
    sent = [block for block in response.text.split("\n\n")[:-1] if block != ":"]  # without the heartbeats
    blocks = [dict(line.split(": ", 1) for line in block.split("\n")) for block in sent]
    return [(block.get("event"), json.loads(block["data"])) for block in blocks if block["data"] != "[DONE]"]


def raw_request(path, body, headers=""):
    content = json.dumps(body).encode()
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(content)}\r\n\r\n".encode() + content
    )


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error
