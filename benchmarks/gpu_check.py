"""Builds the project, checks its kernels on a GPU and times them, with no network: python benchmarks/gpu_check.py

Each stage runs in its own process under its own time limit, so one failure hides nothing. The limits add up to
less than 8 minutes. This file imports only the standard library, since nothing is built when it starts.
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


def stages(target: Path, rehearse: bool, wheels: list[str]) -> list[tuple[str, int, list[str]]]:
    """Each stage's name, its limit in seconds and its arguments to Python."""
    install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", str(target)]
    test = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k"]
    timing = ["-m", "benchmarks.gpu_timing", *(["--tiny"] if rehearse else [])]
    # On a GPU nearly all of a test's time is compilation, so the slowest files get a stage each.
    chosen = "triton and bfloat16" if rehearse else "triton"
    return [
        ("build", 70, [*install, str(ROOT), *wheels]),
        ("info", 15, ["-m", "faithsum_fast", "info"]),
        ("attention kernels", 85, [*test, chosen, "tests/test_attention.py"]),
        ("other kernels", 55, [*test, chosen, "tests/test_layer_steps.py", "tests/test_vocabulary.py"]),
        ("copy operator", 20, [*test, "twin" if rehearse else "not opcheck", "tests/test_copy.py"]),
        ("tokens", 50, [*test, "triton and attribution" if rehearse else "triton", "tests/test_backends.py"]),
        ("kernel times", 55, [*timing, "kernels"]),
        ("pipeline times", 120, [*timing, "pipeline"]),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run at tiny size, on the CPU if there is no GPU")
    parser.add_argument("--wheels", nargs="*", default=[], help="wheels that the machine lacks, such as nltk's")
    args = parser.parse_args()

    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder)
        for name in ("benchmarks", "tests"):  # away from the checkout, so that the fresh build is what they import
            shutil.copytree(ROOT / name, target / name)
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PATH": path}
        environment.pop("TRITON_INTERPRET", None)
        if not args.rehearse:
            environment["FAITHSUM_REQUIRE_GPU"] = "1"
        for name, limit, arguments in stages(target, args.rehearse, [os.path.abspath(w) for w in args.wheels]):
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
