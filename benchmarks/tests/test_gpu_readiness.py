"""What can be checked of the GPU path with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check

ROOT = Path(__file__).parents[2]
QUICK = "--cards sm_90 --dtypes bfloat16 --head-sizes 128"


def run(*arguments):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("options", [QUICK, pytest.param("", marks=pytest.mark.slow)], ids=["sm_90", "every card"])
def test_every_triton_kernel_compiles_with_no_spills(options):
    assert "ok sm_90 _attend" in run("-m", "benchmarks.gpu.compile_check", *options.split())


@pytest.mark.parametrize(
    "skipped", ["build info tests", pytest.param("", marks=pytest.mark.slow)], ids=["quick", "built"]
)
def test_gpu_check_rehearsal(tmp_path, skipped):
    run("benchmarks/gpu_check.py", "--rehearse", "-o", tmp_path / "out.json", "--skip", *skipped.split())
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["format"], saved["rehearsal"]) == (1, True)
    assert list(saved["stages"]) == (["timings"] if skipped else ["build", "info", "tests", "timings"])
    measuring = (gpu_check.PARTS[1] | gpu_check.PARTS[2]).keys() - gpu_check.commands(tmp_path, True, []).keys()
    assert {figure["stage"] for figure in saved["figures"]} == measuring


def test_a_part_ends_on_time_and_keeps_what_it_has(tmp_path, monkeypatch):
    # The stage's own child holds the pipe open, as pytest's workers would.
    stuck = """import os, time; print('{"stage": "stuck", "values": [1]}'); os.fork(); time.sleep(600)"""
    stages = [("broken", 60, ["-c", "exit('why')"]), ("stuck", 60, ["-c", stuck]), ("last", 60, ["-c", ""])]
    monkeypatch.setattr(gpu_check, "plan", lambda *_: [stages])
    monkeypatch.setattr(gpu_check, "PART_SECONDS", 3)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "-o", str(path := tmp_path / "out.json")])
    assert gpu_check.main() == 1
    saved = json.loads(text := path.read_text())
    outcomes = [stage["outcome"] for stage in saved["stages"].values()]
    assert outcomes == ["FAILED with status 1", "FAILED by running out of time", "not reached"]
    assert (saved["stages"]["broken"]["output"], saved["figures"]) == (["why"], [{"stage": "stuck", "values": [1]}])
    with pytest.raises(SystemExit):
        gpu_check.main()
    assert path.read_text() == text


def test_each_part_builds_when_run_alone_and_both_build_once(tmp_path):
    def names(*parts):
        planned = gpu_check.plan([*parts], ["long"], gpu_check.commands(tmp_path, False, []), rehearse=False)
        return [name for stages in planned for name, _, _ in stages]

    assert names(1)[0] == names(2)[0] == "build" and "long" not in names(2)
    assert names(1, 2) == names(1) + names(2)[1:]
