import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest.mock import patch

import pytest
import torch
from click.testing import CliRunner

from faithsum_fast.cli import main
from faithsum_fast.models import disk_cache, pretrained
from faithsum_fast.models.packed_file import PAGE, PackedWriter
from faithsum_fast.models.pretrained import load_model
from faithsum_fast.ops.backend import CPU_KERNELS, use_backend

HIDDEN = torch.linspace(-1, 1, 64)[None]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAITHSUM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path, model_folder):
    return shutil.copytree(model_folder, tmp_path / "model")


@pytest.fixture
def packings():
    with patch.object(PackedWriter, "finish", autospec=True, side_effect=PackedWriter.finish) as finish:
        yield finish


def assert_right(folder, model):
    logits = load_model(folder, "float32", "cpu").model.project(HIDDEN)
    torch.testing.assert_close(logits, model.lm_head(HIDDEN))


def files(cache, pattern="*.weights"):
    return sorted(cache.glob(f"*/{pattern}"))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "faithsum_fast"]


def test_each_dtype_and_instruction_set_is_packed_once(folder, cache, packings):
    for _ in range(2):
        for kernels in CPU_KERNELS:
            with use_backend(kernels):
                for dtype in ("float32", "float16"):
                    load_model(folder, dtype, "cpu")
    assert packings.call_count == len(files(cache)) == 2 * len(CPU_KERNELS)


def test_changed_weights_replace_every_stale_file(folder, cache, llama):
    load_model(folder, "float16", "cpu")
    before, path = load_model(folder, "float32", "cpu"), folder / "model.safetensors"
    status, head = path.stat(), llama.lm_head.weight.numpy()
    path.write_bytes(path.read_bytes().replace(head.tobytes(), (-head).tobytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # the same size and time, as `cp -p` may leave
    after = load_model(folder, "float32", "cpu")
    torch.testing.assert_close(after.model.project(HIDDEN), -llama.lm_head(HIDDEN))
    torch.testing.assert_close(before.model.project(HIDDEN), llama.lm_head(HIDDEN))  # its mapping outlives the file
    assert len(files(cache)) == 1 and after.info.fingerprint != before.info.fingerprint


def test_a_changed_template_or_transformers_needs_no_packing(folder, cache, packings, monkeypatch):
    load_model(folder, "float32", "cpu")
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert load_model(folder, "float32", "cpu").tokenizer.chat_template.startswith("Q: ")
    before = files(cache, "*.description")
    monkeypatch.setattr(pretrained, "version", lambda _: "99")
    load_model(folder, "float32", "cpu")
    assert len(before) == len(after := files(cache, "*.description")) == packings.call_count == 1 and before != after


def test_another_layout_of_the_kernels_is_stale(folder, cache, packings, monkeypatch):
    load_model(folder, "float32", "cpu")
    monkeypatch.setattr(pretrained, "packing_sample", lambda *_: 0)
    load_model(folder, "float32", "cpu")
    assert (packings.call_count, len(files(cache))) == (2, 1)


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "cut at the start": lambda data: data[-5 * PAGE :],
    "longer": lambda data: data + b"more",
    "zeros": lambda data: bytes(len(data)),
    "index": lambda data: data[:-100] + b"?" + data[-99:],
    "a page of zeros": lambda data: data[: 2 * PAGE] + bytes(PAGE) + data[3 * PAGE :],
    "pages swapped": lambda data: data[PAGE : 2 * PAGE] + data[:PAGE] + data[2 * PAGE :],
    "one bit": lambda data: data[:9999] + bytes([data[9999] ^ 1]) + data[10000:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_made_again(folder, cache, llama, caplog, damage):
    load_model(folder, "float32", "cpu")
    whole = {path: path.read_bytes() for path in (*files(cache), *files(cache, "*.description"))}
    for path, data in whole.items():
        path.write_bytes(DAMAGE[damage](data))
    assert_right(folder, llama)
    assert {path: path.read_bytes() for path in whole} == whole
    assert ["damaged" in text for text in warnings(caplog)] == [True]


@pytest.mark.parametrize("trouble", ["no room", "fills up", "read-only", "not a folder"])
def test_a_cache_that_cannot_be_written_gives_one_warning(folder, cache, llama, caplog, monkeypatch, trouble):
    def fail(code):
        def raising(*_, **__):
            raise OSError(code, os.strerror(code))

        return raising

    if trouble == "no room":
        monkeypatch.setattr(disk_cache, "SPARE_BYTES", 2**60)
    elif trouble == "fills up":
        monkeypatch.setattr(PackedWriter, "finish", fail(errno.ENOSPC))
    elif trouble == "read-only":  # permissions would not stop root
        monkeypatch.setattr(type(cache), "mkdir", fail(errno.EROFS))
    else:
        cache.write_text("")
    assert_right(folder, llama)
    assert ["cannot be cached" in text for text in warnings(caplog)] == [True]
    assert not files(cache) and not files(cache, "partial")


def test_a_filled_cache_is_read_without_writing(folder, llama, caplog, monkeypatch):
    load_model(folder, "float32", "cpu")
    monkeypatch.setattr(disk_cache.DiskCache, "_locked", lambda *_: pytest.fail("it writes"))
    assert_right(folder, llama)
    assert not warnings(caplog)


def test_two_at_once_pack_once(folder, cache, llama, packings, monkeypatch):
    """Threads stand in for processes: each opens the lock file for itself."""
    load_model(folder, "float16", "cpu")
    both_missed, locked = Barrier(2, timeout=60), disk_cache.DiskCache._locked
    monkeypatch.setattr(disk_cache.DiskCache, "_locked", lambda *args: (both_missed.wait(), locked(*args))[1])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(assert_right, [folder] * 2, [llama] * 2))
    assert packings.call_count == len(files(cache)) == 2


def test_leftovers_go_when_something_is_written(folder, cache, tmp_path):
    gone, busy = (shutil.copytree(folder, tmp_path / name) for name in ("gone", "busy"))
    for each in (folder, gone, busy):
        load_model(each, "float32", "cpu")
    folders = {os.path.basename(model.source): model.folder for model in disk_cache.cached_models(cache)}
    for each in folders.values():
        (each / "partial").write_bytes(b"left by a killed run")
    shutil.rmtree(gone)
    with disk_cache.FileLock(folders["busy"] / "lock"):
        load_model(folder, "float16", "cpu")
    assert files(cache, "partial") == [folders["busy"] / "partial"] and not folders["gone"].exists()
    load_model(folder, "bfloat16", "cpu")
    assert not files(cache, "partial")


def test_info_shows_the_cache_and_it_can_be_turned_off(folder, cache, llama, monkeypatch, tmp_path):
    assert f"{cache}, no packed weights" in CliRunner().invoke(main, ["info"]).stdout
    load_model(folder, "float32", "cpu")
    assert f"{folder}: float32 for {next(iter(CPU_KERNELS))}, 0.6 MiB" in CliRunner().invoke(main, ["info"]).stdout
    shutil.rmtree(cache)
    monkeypatch.setenv("FAITHSUM_CACHE", "off")
    monkeypatch.chdir(tmp_path)
    assert_right(folder, llama)
    assert os.listdir(tmp_path) == ["model"] and "Model cache    off" in CliRunner().invoke(main, ["info"]).stdout
