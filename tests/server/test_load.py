"""Clients that leave, stall, crowd in or should not be there, and the server's start and end."""

import asyncio
import gzip
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor

import httpx
import pytest
from click.testing import CliRunner

from faithsum_fast.attribution.heads import Calibration
from faithsum_fast.cli import main
from faithsum_fast.engine import scheduler
from faithsum_fast.engine.config import Quota
from faithsum_fast.server import guard, service
from faithsum_fast.server.choices import Choice
from faithsum_fast.server.config import Access, Limits
from faithsum_fast.server.metrics import Metrics
from faithsum_fast.server.service import Job
from tests.server.support import HELLO, events_of, is_idle, metric, paused, raw_request, refusal, serving, until
from tests.support import ARTICLES

CHAT = "/v1/chat/completions"
SHORT = {"messages": HELLO, "temperature": 0, "max_tokens": 8}
ENDLESS = SHORT | {"max_tokens": 2000, "min_tokens": 2000}


def sent(server, path, body):
    connection = socket.create_connection(server.address)
    connection.sendall(raw_request(path, body))
    return connection


@pytest.mark.parametrize(
    "path, body", [(CHAT, ENDLESS), (CHAT, ENDLESS | {"stream": True}), ("/v1/summarize", {"document": ARTICLES[6]})]
)
def test_a_client_that_leaves_is_cancelled_within_a_step(server, path, body):
    with paused(server) as steps:
        with sent(server, path, body):
            until(lambda: steps.waiting == 1)
        until(lambda: metric(server, "requests_in_flight") == 0)
        steps.release()
        until(lambda: is_idle(server))
        assert steps.waiting == 1


@pytest.mark.parametrize("turns", range(6))
def test_a_client_that_leaves_just_after_a_token_is_still_cancelled(turns):
    async def is_cancelled():
        job = Job(Metrics())
        job.handle = Future()
        job.handle.add_done_callback(job.touch)
        route = asyncio.ensure_future(job.result())
        await asyncio.sleep(0.01)
        job.wrote()
        for _ in range(turns):  # of the event loop, so that the cancellation meets each stage of waking
            await asyncio.sleep(0)
        route.cancel()
        job.handle.set_exception(Quota.closing())
        await asyncio.wait([route])
        return route.cancelled()

    assert asyncio.run(is_cancelled())


@pytest.mark.parametrize("path, body", [(CHAT, SHORT), ("/v1/summarize", {"document": "It rained.", "max_words": 5})])
def test_a_stream_that_waits_gets_heartbeats(server, monkeypatch, path, body):
    monkeypatch.setattr(service, "HEARTBEAT_SECONDS", 0.01)
    with paused(server) as steps, server.http.stream("POST", path, json=body | {"stream": True}) as response:
        assert ":" in response.iter_lines() and steps.waiting <= 1
    until(lambda: is_idle(server))


def test_a_client_that_reads_nothing_holds_up_nobody_and_is_dropped(server, monkeypatch):
    monkeypatch.setattr(guard, "STALL_SECONDS", 1)
    wordy = {"max_tokens": 300, "min_tokens": 300, "n": 16, "logprobs": True, "top_logprobs": 20, "stream": True}
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(server.address)
        before = metric(server, "requests_total", route=CHAT, status="499") or 0
        connection.sendall(raw_request(CHAT, SHORT | wordy))
        assert server.http.post(CHAT, json=SHORT).status_code == 200
        until(lambda: metric(server, "requests_total", route=CHAT, status="499") == before + 1)
    until(lambda: is_idle(server))


def test_a_novel_adds_little_to_a_short_requests_steps(server):
    engine, rows = server.service.engine, []

    def count(batch):
        if metric(server, "requests_in_flight") == 2 and any(not quota.background for quota in engine._quotas):
            rows.append(batch.inputs().shape[1])

    alone = server.http.post(CHAT, json=SHORT | {"cache_salt": "alone"}).json()["choices"]
    with sent(server, "/v1/summarize", {"document": "\n\n".join(ARTICLES * 8)}):
        until(lambda: metric(server, "cache_slots", state="held"))
        engine.before_step = count
        assert server.http.post(CHAT, json=SHORT).json()["choices"] == alone
        engine.before_step = None
        assert metric(server, "cache_slots", state="held") and rows and sorted(rows)[len(rows) // 2] < 100
        assert sum(rows[:8]) < 8 * 100
    until(lambda: is_idle(server))


def test_a_slow_machine_reads_a_novel_in_small_steps_for_whoever_arrives(server, monkeypatch):
    monkeypatch.setattr(scheduler, "BACKGROUND_SECONDS", 0.05)
    sizes, engine = [], server.service.engine

    def slow(batch):
        sizes.append(sum(len(chunk.tokens) for chunk in batch.prefill))
        time.sleep(sizes[-1] / 2000)

    monkeypatch.setattr(engine, "before_step", slow)
    with sent(server, "/v1/summarize", {"document": "\n\n".join(ARTICLES * 8), "cache_salt": "slow"}):
        until(lambda: len(sizes) > 8)
    until(lambda: is_idle(server))
    assert 0 < max(sizes[1:]) <= 100 < engine.config.step_tokens


def test_a_requests_own_fault_ends_no_other(server, monkeypatch, caplog):
    def broken(self, tokens):
        raise RuntimeError("a private document")

    monkeypatch.setattr(Choice, "stops", broken)
    alone = server.http.post(CHAT, json=SHORT).json()["choices"]
    with ThreadPoolExecutor() as pool:
        with paused(server):
            bad, good = (pool.submit(server.http.post, CHAT, json=SHORT | more) for more in ({"stop": "x"}, {}))
            until(lambda: len(server.service._handles) == 2)
        assert good.result().json()["choices"] == alone and refusal(bad.result(), 500)["type"] == "server_error"
    assert "RuntimeError" in caplog.text and "a private document" not in bad.result().text
    assert "RuntimeError: a private document" not in caplog.text


@pytest.mark.parametrize(
    "body, cause",
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a": ' + b"[" * 32 + b"]" * 32 + b"}", "nested"),
        (b'{"a": [' + b"[]," * 600_000 + b"1]}", "brackets and commas"),
        (b'{"prompt": [600]}', "vocabulary"),
        (b'{"prompt": ""}', "no tokens"),
    ],
    ids=range(10),
)
def test_malformed_bodies(server, body, cause):
    assert cause in refusal(server.http.post("/v1/completions", content=body))["message"]


def test_limits_on_the_body_and_the_queue(model_folder, monkeypatch):
    with serving(model_folder, limits=Limits(body_bytes=1000, requests=3)) as server:
        refusal(server.http.post(CHAT, content=iter([b" " * 600] * 2)), 413)
        packed = {"file": ("a.txt.gz", gzip.compress(b"Word. " * 200))}
        assert "text of the files" in refusal(server.http.post("/v1/summarize", files=packed), 413)["message"]
        with socket.create_connection(server.address) as connection:  # refused before any of it is sent
            connection.sendall(b"POST /v1/cite HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999999\r\n\r\n")
            assert b" 413 " in connection.recv(100)
        for body, count in [(ENDLESS, 3), (ENDLESS | {"user": "x" * 850}, 2)]:
            with paused(server):
                waiting = [sent(server, CHAT, body) for _ in range(count)]
                until(lambda count=count: len(server.service._handles) == count)
                response = server.http.post(CHAT, json=body)
                assert refusal(response, 429)["code"] == "queue_full" and response.headers["retry-after"] == "2"
                assert server.http.get("/health").json() == {"status": "ready"}
                for connection in waiting:
                    connection.close()
            until(lambda: is_idle(server))
        monkeypatch.setattr(guard, "STALL_SECONDS", 0.05)
        with socket.create_connection(server.address) as connection:
            connection.sendall(raw_request(CHAT, SHORT)[:-5])
            assert b" 408 " in connection.recv(100)
        assert server.http.post(CHAT, json=SHORT).status_code == 200


def test_hosts_origins_and_the_key(model_folder):
    with serving(model_folder, Access("secret", ("Summaries.example",))) as server:

        def status(path="/v1/models", **headers):
            return server.http.get(path, headers={"authorization": "Bearer secret"} | headers).status_code

        assert {status(host=host) for host in ("localhost:1", "[::1]:2", "summaries.example")} == {200}
        assert {status(host=host) for host in ("other.example", "localhost.other.example", "[", "")} == {403}
        assert {status(origin=origin) for origin in ("https://other.example", "null", "http://127.0.0.1:1")} == {403}
        assert status(origin=server.url) == 200 and status("/nowhere") == 404 and status(CHAT) == 405
        assert {status(authorization=each) for each in ("", "Bearer", "Bearer secre", "Basic secret")} == {401}
        paths = server.http.get("/openapi.json").json()["paths"]
        for path in paths.keys() - {"/health"}:
            (method,) = paths[path]
            assert refusal(server.http.request(method, path), 401) and paths[path][method]["security"]
        assert {server.http.get(path).status_code for path in guard.OPEN_PATHS} == {200}


def test_health_tells_loading_from_ready_from_dead(model_folder, monkeypatch):
    with serving(model_folder, load=False) as server:

        def health():
            return (response := server.http.get("/health")).status_code, response.json()["status"]

        assert health() == (503, "loading") and refusal(server.http.post(CHAT, json=SHORT), 503)["code"] == "loading"
        server.start()
        assert health() == (200, "ready") and server.http.post(CHAT, json=SHORT).status_code == 200
        assert 'faithsum_tokens_total{kind="completion"} 8.0' in server.http.get("/metrics").text
        for name in ("before_step", "_restart"):
            monkeypatch.setattr(server.service.engine, name, lambda *_: 1 / 0)
        assert refusal(server.http.post(CHAT, json=SHORT), 503)["code"] == "dead" and health() == (503, "dead")


@pytest.mark.parametrize(
    "flags, cause",
    [(["--host", "0.0.0.0"], "--allow-no-key"), (["--api-key", ""], "empty"), (["--checker", "a"], "--check")],
)
def test_unsafe_or_idle_flags_are_refused(flags, cause):
    done = CliRunner().invoke(main, ["serve", "--port", "0", *flags])
    assert done.exit_code == 2 and cause in done.output


def test_sigterm_finishes_what_is_in_flight_and_no_document_is_logged(server, model_folder, tmp_path):
    Calibration("random", server.service.info.fingerprint, [[0, 1]], 0).write(tmp_path / "heads.json")
    flags = ["--port=0", f"--model={model_folder}", "--device=cpu", f"--heads={tmp_path / 'heads.json'}"]
    with subprocess.Popen(
        [sys.executable, "-m", "faithsum_fast", "serve", *flags], stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            url = next(found[1] for line in child.stderr if (found := re.match(r"Ready at (.+)", line)))
            body = ENDLESS | {"messages": [{"role": "user", "content": "private"}], "stream": True}
            with httpx.stream("POST", f"{url}{CHAT}?private", json=body, trust_env=False, timeout=120) as response:
                child.send_signal(signal.SIGTERM)
                response.read()
            assert events_of(response)[-1][1]["choices"][0]["finish_reason"] == "length"
            assert child.stderr.read() == "" and child.wait() == 0
        finally:
            child.kill()


@pytest.mark.slow
def test_a_seeded_schemathesis_run_finds_no_server_error(model_folder, tmp_path):
    flags = ["--seed=1", "--checks=not_a_server_error", "--max-examples=100", "--request-timeout=120"]
    with serving(model_folder, limits=Limits(new_tokens=8)) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *flags]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        until(lambda: is_idle(server))
    print(done.stdout)
    assert done.returncode == 0 and re.search(r"\d{2,} generated", done.stdout), done.stdout + done.stderr
