"""`faithsum info --check` passes on sound kernels, and fails on each kind of fault."""

import math
from functools import partial

import pytest
import torch
from click.testing import CliRunner

from faithsum_fast.cli import main
from faithsum_fast.engine import replay
from faithsum_fast.ops import cases, layer_steps
from faithsum_fast.ops.backend import TRITON, TWIN, use_backend
from faithsum_fast.ops.products import QUANTIZATIONS
from faithsum_fast.profiling import self_check
from faithsum_fast.profiling.random_models import TINY


@pytest.fixture
def check(monkeypatch):
    """Runs the command at a tiny shape. Returns its status, and the rest of each row by its name."""
    monkeypatch.setattr(self_check, "self_check", partial(self_check.self_check, shape=TINY, keys=64))

    def run(*options):
        result = CliRunner().invoke(main, ["info", "--check", "--device", "cpu", *options])
        rows = result.stdout.partition("Allowed\n")[2].splitlines()[:-1]
        return result.exit_code, {row[:47].strip(): row[47:] for row in rows}

    return run


def failed(rows):
    return {name for name, rest in rows.items() if not rest.startswith("ok")}


def test_sound_kernels_pass(check, dtype):
    status, rows = check("--dtype", str(dtype).removeprefix("torch."))
    assert (status, failed(rows)) == (0, set())
    assert {"prefill attention", *(f"{name} product, 257 rows" for name in QUANTIZATIONS)} <= rows.keys()
    assert "steps replayed" in rows["replay of a decoder, float32"]


@pytest.mark.slow
def test_tritons_kernels_pass():
    pytest.importorskip("triton")
    with use_backend(TRITON):
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        outcomes = list(self_check.self_check(device, torch.float16, TINY, keys=64))
    assert [each for each in outcomes if each.status == self_check.FAILED] == []
    assert sum("steps replayed" in each.note for each in outcomes) == 2


def test_a_wrong_kernel_and_a_crashing_one_fail_alone(check, monkeypatch):
    real = layer_steps.run_native

    def faulty(backend, kernel, dtype, **fields):
        if kernel == "add_layer_norm":
            raise RuntimeError("illegal\naddress")
        real(backend, kernel, dtype, **fields)
        if kernel == "rotate_and_store" and fields["query_norm"] is not None:
            fields["value_cache"][0, -1] += 1  # outside its slots, and nowhere in its result

    monkeypatch.setattr(layer_steps, "run_native", faulty)
    status, rows = check()
    assert (status, failed(rows)) == (1, {"layer norm", "add and layer norm", "rotary with head norms"})
    assert rows["layer norm"].endswith("RuntimeError: illegal address")


def test_a_stale_replay_fails(check, monkeypatch):
    def stale(forward):
        result = forward()
        return result, lambda: result

    monkeypatch.setattr(replay, "TapeRecorder", lambda: stale)
    status, rows = check()
    assert (status, failed(rows)) == (1, {"replay of a decoder, float32"})


def test_no_replay_is_no_pass(check, monkeypatch):
    monkeypatch.setattr("faithsum_fast.models.llama.Llama.capturable", False)
    status, rows = check()
    assert status == 1 and rows["replay of a decoder, float32"].endswith("no step was replayed")


def test_refusals(check):
    with use_backend(TWIN):
        assert check() == (2, {})
    assert check("--dtype", "int3") == (2, {})
    assert CliRunner().invoke(main, ["info", "--device", "cpu"]).exit_code == 2


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([1.0, -4.0, -math.inf], [2.0, -4.0, -math.inf], 0.25),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([1.0, 1.0], [-math.inf, 1.0], math.inf),
        ([100001], [100000], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_relative_error(found, expected, error):
    assert cases.relative_error([torch.tensor(found)], [torch.tensor(expected)]) == error
