"""What can be checked of the GPU path with no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*arguments):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("dtypes", ["bfloat16", pytest.param("float16 float32", marks=pytest.mark.slow)])
def test_every_triton_kernel_compiles_with_no_spills(dtypes):
    report = run("-m", "benchmarks.gpu.compile_check", *dtypes.split())
    assert "ok sm_80 _attend" in report and "ok sm_90 _attend" in report


def test_gpu_check_rehearsal():
    assert "times the tuned reference" in run("benchmarks/gpu_check.py", "--rehearse", "--skip", "build")


@pytest.mark.slow
def test_gpu_check_builds_with_no_network():
    report = run("benchmarks/gpu_check.py", "--rehearse")
    assert "build: passed" in report and "times the tuned reference" in report
