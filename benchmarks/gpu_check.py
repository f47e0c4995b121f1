"""Builds the project, checks its kernels on a GPU and times them, with no network: python benchmarks/gpu_check.py

Each stage runs in its own process under its own time limit, so one failure hides nothing. This file imports only the
standard library, since nothing is built when it starts.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


KERNEL_TESTS = (
    "ops/test_attention.py",
    "ops/test_layer_steps.py",
    "ops/test_vocabulary.py",
    "ops/test_int8.py",
    "ops/test_backends.py",
    "ops/test_copy.py",
    "engine/test_speculation.py",
    "engine/test_replay.py",
    "attribution/test_citations.py",
    "checking/test_checking.py",
    "profiling/test_memory.py",
)
TIMINGS = {"kernels": 120, "answers": 70, "many-documents": 330, "one-document": 60, "bart": 70}  # seconds
LONG = ["profile", "--config", "llama-3.1-8b", "--lengths", "1k,8k,32k,128k", "--no-reference", "--device", "cuda"]


def stages(target: Path, rehearse: bool, wheels: list[str]) -> dict[str, tuple[int, list[str]]]:
    """Each stage's limit in seconds and its arguments to Python."""
    install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", str(target)]
    # On a GPU nearly all of a test's time is compilation, which workers share out.
    workers = min(12, os.cpu_count() or 1)
    test = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:benchmark"]
    test += [f"tests/{name}" for name in KERNEL_TESTS]
    on_gpu = ["-n", str(workers), "-k", "triton or survive or (test_copy and not opcheck)"]
    timing = ["-m", "benchmarks.gpu.timing"]
    timings = {name: (limit, [*timing, name]) for name, limit in TIMINGS.items()}
    timings |= {
        "estimate": (30, ["-m", "faithsum_fast", *LONG, "--estimate"]),
        "long": (150, ["-m", "faithsum_fast", *LONG]),
    }
    return {
        "build": (90, [*install, str(ROOT), *wheels]),
        "info": (30, ["-m", "faithsum_fast", "info"]),
        "tests": (60 + 600 // workers, [*test, *(["-k", "triton and worked_example"] if rehearse else on_gpu)]),
    } | ({"timings": (60, [*timing, "--tiny", *TIMINGS])} if rehearse else timings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run at tiny size, on the CPU if there is no GPU")
    parser.add_argument("--wheels", nargs="*", default=[], help="wheels that the machine lacks, such as nltk's")
    parser.add_argument(
        "--skip",
        nargs="*",
        default=[],
        choices=["build", "info", "tests", *TIMINGS, "estimate", "long"],
        help="stages to leave out",
    )
    args = parser.parse_args()

    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder)
        for name in ("benchmarks", "tests"):  # away from the checkout, so that the fresh build is what they import
            shutil.copytree(ROOT / name, target / name)
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PATH": path, "OMP_NUM_THREADS": "2"}
        environment.pop("TRITON_INTERPRET", None)
        if not args.rehearse:
            environment["FAITHSUM_REQUIRE_GPU"] = "1"
        chosen = stages(target, args.rehearse, [os.path.abspath(wheel) for wheel in args.wheels])
        for name, (limit, arguments) in chosen.items():
            if name in args.skip:
                outcomes[name] = "skipped"
                continue
            print(f"\n== {name} ==", flush=True)
            start, limit = time.monotonic(), limit * (5 if args.rehearse else 1)
            try:
                status = subprocess.run(
                    [sys.executable, *arguments], cwd=target, env=environment, timeout=limit
                ).returncode
                outcome = "passed" if status == 0 else f"FAILED with status {status}"
            except subprocess.TimeoutExpired:
                outcome = "FAILED by running out of time"
            outcomes[name] = f"{outcome} in {time.monotonic() - start:.0f} s"
    print("\n== all stages ==", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(any("FAILED" in outcome for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
