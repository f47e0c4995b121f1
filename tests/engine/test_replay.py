"""A replayed step must give what an eager one does, and a step must neither wait for the device nor loop in Python."""

import random
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from faithsum_fast.attribution.attention import head_weights
from faithsum_fast.engine import replay
from faithsum_fast.engine.requests import Generate, Rule, Score, Search, single
from faithsum_fast.engine.runner import ModelRunner
from faithsum_fast.models.registry import from_module
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.ops.backend import TRITON, use_backend
from tests.support import new_engine, prepare, run_on, tiny_bart, tiny_model

RULES = [Rule(alpha=1.0, penalty=1.5), Rule(dola_layers=(0, 1), convention="transformers"), Rule(0.1, adaptive=True)]


def run(model, requests, **limits):
    return run_on(new_engine(model, **limits), map(single, requests))


@contextmanager
def counted_replays():
    """For each step on fixed buffers, whether it had been recorded before."""
    repeats, real = [], replay._Recording.run

    def count(self, *args):
        repeats.append(self._recorded)
        return real(self, *args)

    with patch.object(replay._Recording, "run", count):
        yield repeats


def mixed_requests(model, rng, count):
    """They end at different steps, so rows move between replays. Some have more sentences than a piece holds."""
    weights = head_weights(model.config, "all")
    for index in range(count):
        prompt, rule = rng.choices(range(3, 600), k=rng.choice([6, 80])), RULES[index % 3]
        pooling = Pooling([(at, at + 2) for at in range(0, len(prompt), 2)], weights)
        negative = prompt[:-2] if rule.alpha else None
        yield Generate(prompt, rng.randint(4, 9), 3, range(30), negative, rule=rule, pooling=pooling)


def assert_replays_equal_eager(model, requests, **limits):
    with counted_replays() as repeats:
        expected = run(model, requests, recorded_rows=0, **limits)
        assert not repeats
        found = run(model, requests, **limits)
    assert any(repeats)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours[:2] == theirs[:2]
        torch.testing.assert_close(ours.mass, theirs.mass, rtol=1e-4, atol=1e-7)


def test_replays_equal_eager_steps(device):
    model = prepare(tiny_model("qwen3", device=device))
    requests = list(mixed_requests(model, random.Random(0), 3))
    shortened = [replace(each, max_new_tokens=most) for each, most in zip(requests, (4, 5, 4), strict=True)]
    assert_replays_equal_eager(model, shortened, overhead_rows=0)


@pytest.mark.parametrize("seed", range(6))
def test_replays_survive_arrivals_guesses_and_a_growing_cache(seed):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, rng = prepare(tiny_model("mistral", device=device)), random.Random(seed)
    requests = [Generate([5, 6], 6), *mixed_requests(model, rng, 30), Generate([5, 6] * 300, 40)]
    assert_replays_equal_eager(model, requests, batch_size=rng.choice([1, 4, 12]), overhead_rows=rng.choice([0, 64]))


def test_beams_are_replayed_with_triton():
    with use_backend(TRITON):
        model = prepare(tiny_bart("cuda" if torch.cuda.is_available() else "cpu"))
        pooling = Pooling([(1, 3), (3, 6)], head_weights(model.config, "all"))
        sources = [1, 50, 60, 70, 80, 90, 2], [1, 9, 8, 7, 6, 5, 4, 3, 2]
        searches = [
            Search(Generate([2], 5 + extra, 5, [2], pooling=pooling, source=source, beams=2), forced_first=[1])
            for extra, source in enumerate(sources)
        ]
        assert_replays_equal_eager(model, searches)


def test_results_outlive_the_buffers(llama):
    model = prepare(llama)
    pooling = Pooling([(0, 1), (1, 9)], head_weights(model.config, "all"))
    requests = [Score([5], list(range(10, 22)), pooling)]
    torch.testing.assert_close(run(model, requests, step_tokens=3), run(model, requests, recorded_rows=0))


@contextmanager
def around_launch(guard):
    real = ModelRunner.run

    def launch(self, *args):
        with guard():
            return real(self, *args)

    with patch.object(ModelRunner, "run", launch):
        yield


def test_a_step_reads_no_device_value_with_triton():
    """A GPU reports any wait. With none, the model stands on the meta device, whose tensors have no values to read."""
    on_gpu, launching = torch.cuda.is_available(), []

    @contextmanager
    def guard():
        launching.append(True)
        if on_gpu:
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            launching.clear()
            if on_gpu:
                torch.cuda.set_sync_debug_mode("default")

    def made_up(tensor):
        assert not launching
        return torch.full(tensor.shape, 99, dtype=tensor.dtype)

    with use_backend(TRITON), around_launch(guard), counted_replays() as repeats:
        model = from_module(tiny_model("llama", torch.float16).to("cuda" if on_gpu else "meta"))
        requests = list(mixed_requests(model, random.Random(1), 6))
        requests += [Generate([5, 6], 4, rule=Rule(temperature=0.7, top_p=0.9), logprobs=True, stop=lambda _: False)]
        if on_gpu:
            results = run(model, requests, overhead_rows=0)
        else:
            with patch("faithsum_kernels.launch.run"), patch.object(torch.Tensor, "cpu", made_up):
                results = run(model, requests, overhead_rows=0)
    assert any(repeats) and all(result.tokens for result in results)


def test_a_steps_python_does_not_grow_with_the_batch(llama):
    model = prepare(llama)
    pooling = Pooling([(0, 1), (1, 3)], head_weights(model.config, "all"))

    def lines_run(sequences, steps):
        requests = [
            Generate([5, 6, 7 + index], steps, steps, [2], [5], rule=RULES[0], pooling=pooling)
            for index in range(sequences)
        ]
        count, before = 0, sys.gettrace()

        def trace(frame, event, _):
            nonlocal count
            count += event == "line"
            return trace if "faithsum_fast" in frame.f_code.co_filename else None

        sys.settrace(trace)
        try:
            run(model, requests, overhead_rows=0)
        finally:
            sys.settrace(before)
        return count

    assert lines_run(30, 12) - lines_run(30, 6) == lines_run(2, 12) - lines_run(2, 6) > 0


def test_a_replayed_pass_on_the_cpu_allocates_no_tensor(llama):
    allocations, real = [], replay._Recording.run

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            allocations[-1] += any(each.alias_info is None for each in function._schema.returns)
            return function(*args, **(kwargs or {}))

    def watched(self, *args):
        allocations.append(0)
        with Watch():
            return real(self, *args)

    with patch.object(replay._Recording, "run", watched):
        run(prepare(llama), [Generate([5, 6, 7], 6)], overhead_rows=0)
    assert allocations[0] > 0 and allocations[1:] == [0] * 4  # the first is the recording
