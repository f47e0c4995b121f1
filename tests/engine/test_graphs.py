"""What the engine does for a GPU, as far as it can be tested with none: CUDA's graphs are fakes here."""

import random
import weakref
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from faithsum_fast import FaithsumError
from faithsum_fast.engine.config import EngineConfig
from faithsum_fast.engine.requests import Generate, Rule, single
from faithsum_fast.engine.sampler import Sampler
from faithsum_fast.kvcache.budget import Footprint
from faithsum_fast.models.registry import from_module
from faithsum_fast.ops import recording
from faithsum_fast.ops.backend import TRITON, use_backend
from tests.engine.test_engine import assert_no_leak
from tests.engine.test_replay import counted_replays, run
from tests.engine.test_speculation import RULES, random_request
from tests.support import new_engine, prepare, recorded_steps, run_on, tiny_model

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for a GPU")


@pytest.fixture
def cuda(monkeypatch):
    """Each capture reserves `graph_bytes`, which `empty_cache` frees once no graph is left."""
    fake = SimpleNamespace(reserved=0, graph_bytes=0, captures=0, graphs=weakref.WeakSet(), failure=None)

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            fake.graphs.add(self)
            fake.reserved, fake.captures = fake.reserved + fake.graph_bytes, fake.captures + 1

        def capture_end(self):
            if fake.failure:
                raise fake.failure

        pool = replay = lambda self: None

    def empty_cache():
        fake.reserved *= bool(fake.graphs)

    vars(fake).update(CUDAGraph=Graph, empty_cache=empty_cache, memory_reserved=lambda _: fake.reserved)
    vars(fake).update(device=nullcontext, stream=nullcontext, current_blas_handle=int, mem_get_info=lambda _: [2**40])
    monkeypatch.setattr(recording, "torch", SimpleNamespace(cuda=fake))
    monkeypatch.setattr(recording, "_capture_stream", str)
    with use_backend(TRITON):
        yield fake


def with_graphs(engine):
    engine.runner._recordings._graphs = recording.GraphRecorder(engine.model.device)
    return engine


@no_gpu
def test_a_failed_capture_warns_once_and_changes_no_result(cuda, caplog):
    model, requests = from_module(tiny_model("llama", num_hidden_layers=1)), [Generate([5], 3)]
    cuda.failure = RuntimeError("not permitted")
    found = run_on(with_graphs(new_engine(model, overhead_rows=0)), map(single, requests))
    assert cuda.captures == 1 and len(caplog.messages) == 1
    assert "(not permitted). Going on without graphs" in caplog.text
    with use_backend("twin"):
        assert found == run(model, requests)


@no_gpu
def test_graphs_keep_to_their_share_of_memory_and_give_it_back(cuda):
    model, reserved = from_module(tiny_model("llama", torch.float16).to("meta")), []
    engine = with_graphs(new_engine(model, overhead_rows=0))
    cuda.graph_bytes = (share := Footprint.of(model).graph_bytes(engine.config.recorded_rows)) * 2 // 5
    engine.before_step = lambda _: reserved.append(cuda.reserved)
    with (
        patch("faithsum_kernels.launch.run"),
        patch.object(torch.Tensor, "cpu", lambda tensor: torch.full(tensor.shape, 99, dtype=tensor.dtype)),
    ):
        run_on(engine, [single(Generate([5], 2 * n)) for n in range(1, 15)])
    assert cuda.captures >= 7 and max(reserved) <= share + cuda.graph_bytes and cuda.reserved
    engine.runner._recordings.follow(0)
    assert not cuda.reserved


def test_graphs_count_in_the_budget(llama):
    model, usual = prepare(llama), Footprint.of
    with patch.object(Footprint, "of", lambda model: replace(usual(model), on_gpu=True)):
        counted, without = (new_engine(model, recorded_rows=rows).quota(memory=2**30) for rows in (96, 0))
        assert counted.cache_tokens < 0.75 * without.cache_tokens
        with pytest.raises(FaithsumError, match="graphs 2"):
            new_engine(model).quota(memory=2**27)


def test_the_switch(monkeypatch):
    assert EngineConfig.usual("cuda").recorded_rows
    monkeypatch.setenv("FAITHSUM_GRAPHS", "0")
    assert not EngineConfig.usual("cuda").recorded_rows and EngineConfig.usual("cpu").recorded_rows
    monkeypatch.setenv("FAITHSUM_GRAPHS", "off")
    with pytest.raises(FaithsumError, match="must be 0 or 1"):
        EngineConfig.usual("cuda")


def test_picking_lies_inside_the_recording_with_triton():
    """The penalty is below 1, so a token that was not marked in time would not be picked again."""
    module, rule = tiny_model("llama", num_hidden_layers=1), Rule(alpha=0.5, penalty=0.05)
    requests = [Generate([5], 4, 2, range(300), [6], rule=rule), Generate([7], 4)]
    expected = run(prepare(module), requests, overhead_rows=0)
    with use_backend(TRITON), counted_replays() as repeats, patch.object(Sampler, "tokens", None):
        model = from_module(module.to("cuda" if torch.cuda.is_available() else "cpu"))
        assert run(model, requests, overhead_rows=0, overlap=True) == expected
    assert any(repeats)


@pytest.mark.parametrize("rule", RULES)
def test_planning_ahead_of_the_tokens_changes_no_result(llama, rule):
    model, rng = prepare(llama), random.Random(rule)
    requests = [random_request(model, RULES[rule], rng) for _ in range(6)]
    requests = [replace(each, rule=replace(each.rule, penalty=rng.choice([0.5, 3.0]))) for each in requests]
    engine = new_engine(model, batch_size=4, overhead_rows=0, overlap=True)
    with recorded_steps() as steps:
        found = run_on(engine, map(single, requests))
    assert sum(bool((step.tokens < 0).any()) for step in steps) > 0.8 * len(steps)
    for ours, theirs in zip(found, run(model, requests, overhead_rows=0), strict=True):
        assert ours[:2] == theirs[:2]
        torch.testing.assert_close(ours.mass, theirs.mass, rtol=1e-4, atol=1e-7)
    assert_no_leak(engine)


def test_a_step_that_can_guess_waits_for_its_tokens(llama):
    with recorded_steps() as steps:
        run(prepare(llama), [Generate([5, 6], 9)], overlap=True)
    assert all(step.awaited is None for step in steps)
