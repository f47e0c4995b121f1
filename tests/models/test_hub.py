"""Revisions, downloads and round trips, against a small hub of our own on this machine."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from click.testing import CliRunner
from huggingface_hub import HfApi, constants

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.cli import main
from faithsum_fast.models.info import fingerprint
from faithsum_fast.models.pretrained import load_model
from tests.support import DOCUMENTS, tiny_model

NAME, FIRST, SECOND = "lab/tiny", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        if not hub.branches:  # it is down, and hangs up
            return
        revision, _, file = self.path.removeprefix(f"/{NAME}/resolve/").partition("/")
        commit, data, headers = hub.branches.get(revision, revision), b"", {}
        if not self.path.startswith(f"/{NAME}/resolve/"):
            headers["X-Error-Code"] = "EntryNotFound"
        elif not (hub.root / commit).is_dir():
            headers["X-Error-Code"] = "RevisionNotFound"
        elif (path := hub.root / commit / file).is_file():
            data = path.read_bytes()
            headers |= {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
        else:
            headers |= {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
        self.send_response(404 if "X-Error-Code" in headers else 200)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, model_folder, tokenizer):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.requests, server.branches = tmp_path / "hub", [], {"main": FIRST, "v2": SECOND}
    shutil.copytree(model_folder, server.root / FIRST)
    server.second = tiny_model("qwen3")
    server.second.save_pretrained(server.root / SECOND, max_shard_size="200KB")
    tokenizer.save_pretrained(server.root / SECOND)
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
    # transformers keeps one client, with the address that it first saw.
    monkeypatch.setattr("transformers.utils.hub._hf_api", HfApi(address), raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("FAITHSUM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def loaded(revision=None):
    return load_model(NAME, "float32", "cpu", revision).info.fingerprint


def test_a_warm_start_takes_one_request_and_works_offline(hub, monkeypatch):
    assert loaded("v2") == fingerprint(hub.second)
    hub.requests.clear()
    assert loaded("v2") == fingerprint(hub.second)
    assert hub.requests == [("HEAD", f"/{NAME}/resolve/v2/config.json")]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for cache in (True, False):
        monkeypatch.setenv("FAITHSUM_CACHE", str(hub.root.parent / "cache") if cache else "off")
        assert loaded("v2") == fingerprint(hub.second) and len(hub.requests) == 1
    with pytest.raises(FaithsumError, match="has not been downloaded"):
        loaded()


def test_a_hub_that_is_down_does_not_stop_a_warm_start(hub, llama):
    loaded()
    hub.branches.clear()
    assert loaded() == fingerprint(llama)


def test_a_branch_that_moves_replaces_its_cache(hub, llama, tmp_path):
    assert loaded() == fingerprint(llama)
    hub.branches["main"] = SECOND
    assert loaded() == fingerprint(hub.second) and len(list(tmp_path.glob("cache/*/*.weights"))) == 1
    assert loaded(FIRST) == fingerprint(llama)
    with pytest.raises(FaithsumError, match="no such revision"):
        loaded("v3")


def test_a_revision_is_recorded_only_when_given(hub, model_folder, tmp_path):
    assert "revision" not in Summarizer.from_pretrained(NAME).summarize(DOCUMENTS[2], max_new_tokens=2).settings
    command = ["summarize", "--model", NAME, "--revision", "v2", "--max-new-tokens", "2", "-o", str(tmp_path / "out")]
    assert CliRunner().invoke(main, command, input="Text.", catch_exceptions=False).exit_code == 0
    assert json.loads((tmp_path / "out").read_text())["settings"]["revision"] == "v2"
    assert any(SECOND in path and "safetensors" in path for _, path in hub.requests)
    with pytest.raises(FaithsumError, match="is a folder"):
        Summarizer.from_pretrained(model_folder, revision="v2")


@pytest.mark.parametrize("why", ["quantised", "conv layers", "no room for the model"])
def test_a_refused_model_is_not_downloaded(hub, why):
    model = tiny_model("lfm2", layer_types=["conv", "full_attention"]) if why == "conv layers" else tiny_model("llama")
    model.save_pretrained(hub.root / FIRST)
    if why == "quantised":
        config = hub.root / FIRST / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "awq"}}))
    done = CliRunner().invoke(main, ["summarize", "--model", NAME, "--memory", "1MiB"], input="Text.")
    assert done.exit_code == 2 and why in done.stderr
    assert hub.requests and not any("safetensors" in path or ".bin" in path for _, path in hub.requests)
