import gc
import os
import shutil
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    assert not os.environ.get("FAITHSUM_REQUIRE_GPU"), "torch sees no GPU"
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer

from faithsum_fast.attribution import heads
from faithsum_fast.engine.engine import Engine
from faithsum_fast.ops.backend import CPU_KERNELS, TRITON, use_backend
from faithsum_fast.profiling.stand_ins import small_tokenizer
from tests.support import SMOL, tiny_model

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


def pytest_collection_finish():
    """The imported modules are very many objects, which every full garbage collection would walk again."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's extension reports leaks at exit


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """Triton's interpreter sets `triton.language` up again in each nested call. Once for each module is enough."""
    if "TRITON_INTERPRET" not in os.environ or not find_spec("triton"):
        yield
        return
    from triton.runtime.interpreter import InterpretedFunction

    call, modules = InterpretedFunction.__call__, set()

    def call_again(self, *args, **kwargs):
        if self.fn.__module__ in modules:
            return self.rewrite()(*args, **kwargs)
        modules.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedFunction, "__call__", call_again)
        yield


@pytest.fixture(autouse=True, scope="session")
def private_calibrations(tmp_path_factory):
    """The user's own are neither read nor written. A random model gets two fixed heads, and so never calibrates."""
    stored, stand_in = heads.stored, heads.Calibration("random", "", [[0, 1], [1, 0]], 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("assets")))
        patch.setenv("FAITHSUM_CACHE", str(tmp_path_factory.mktemp("packed")))  # subprocesses inherit this
        patch.setattr(heads, "stored", lambda fingerprint: stored(fingerprint) or stand_in)
        yield stored


@pytest.fixture(autouse=True)
def empty_caches():
    """Models are shared between tests, and a prefix from another test would hide work from this one."""
    for engine in list(Engine.alive):
        engine.clear_cache()


@pytest.fixture
def uncalibrated(private_calibrations, monkeypatch, tmp_path):
    """As a new user has it."""
    monkeypatch.setattr(heads, "stored", private_calibrations)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def two_threads():
    """`make test` gives each of its processes one thread, which would hide a race in a kernel."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(2, before))
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=[*CPU_KERNELS, TRITON])
def device(request, two_threads):
    """Runs the test on each set of kernels. Triton's run on the GPU if there is one, else in the interpreter."""
    if request.param == TRITON:
        pytest.importorskip("triton")
    torch.manual_seed(0)
    with use_backend(request.param):
        yield torch.device("cuda:0" if request.param == TRITON and torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(scope="session")
def tokenizer():
    return small_tokenizer()


@pytest.fixture(scope="session")
def bart_tokenizer():
    tokenizer = small_tokenizer()
    tokenizer.bos_token, tokenizer.chat_template = "<|im_start|>", None
    return tokenizer


@pytest.fixture(scope="session")
def llama():
    return tiny_model("llama")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, llama, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    llama.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert program, f"these tests need one of {', '.join(BROWSERS)} on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture(scope="session")
def smol():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), AutoTokenizer.from_pretrained(SMOL)
