"""Builds the project, checks its kernels on a GPU and times them, with no network: python benchmarks/gpu_check.py

It has two parts of under nine minutes each, with the most valuable stages first. Each stage runs in its own process
under its own time limit, so one failure hides nothing. This file imports only the standard library, since nothing is
built when it starts.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FORMAT = 1
PART_SECONDS = 525
REHEARSAL_SECONDS = 1800  # for a stage and for a part, on a few shared cores

# Each stage's limit in seconds. The limits are generous, so a part's own limit may end it first.
PARTS = {
    1: {
        "build": 120,
        "check": 120,
        "answers": 90,
        "choosing": 45,
        "many-documents": 150,
        "many-documents-int8": 120,
        "one-document": 60,
        "quantised": 120,
        "generate": 60,
    },
    2: {
        "build": 120,
        "info": 120,
        "bart": 90,
        "adapter": 90,
        "peers": 180,
        "tests": 120,
        "kernels": 120,
        "estimate": 30,
        "long": 150,
    },
}
KERNEL_TESTS = (
    "ops/test_attention.py",
    "ops/test_layer_steps.py",
    "ops/test_vocabulary.py",
    "ops/test_quantised.py",
    "ops/test_gpu_routes.py",
    "ops/test_backends.py",
    "ops/test_copy.py",
    "engine/test_speculation.py",
    "engine/test_replay.py",
    "engine/test_choosing.py",
    "attribution/test_citations.py",
    "checking/test_checking.py",
    "profiling/test_memory.py",
)
MEASURE = ["-m", "benchmarks.gpu.timing", "--json"]
LONG = ["profile", "--config", "llama-3.1-8b", "--lengths", "1k,8k,32k,128k", "--no-reference", "--device", "cuda"]


def commands(target: Path, rehearse: bool, wheels: list[str]) -> dict[str, list[str]]:
    """Python's arguments for the stages that are not those of benchmarks/gpu/timing.py."""
    install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", str(target)]
    test = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:benchmark"]
    test += [f"tests/{name}" for name in KERNEL_TESTS]
    # On a GPU nearly all of a test's time is compilation, which workers share out.
    on_gpu = [
        "-n",
        str(min(12, os.cpu_count() or 1)),
        "-k",
        "triton or survive or gpu_routes or (test_copy and not opcheck)",
    ]
    return {
        "build": [*install, str(ROOT), *map(os.path.abspath, wheels)],
        "info": ["-m", "faithsum_fast", "info", "--check"],
        "tests": [*test, *(["-k", "triton and worked_example"] if rehearse else on_gpu)],
        "estimate": ["-m", "faithsum_fast", *LONG, "--estimate"],
        "long": ["-m", "faithsum_fast", *LONG],
    }


def plan(
    parts: list[int], skipped: list[str], others: dict[str, list[str]], rehearse: bool
) -> Iterator[list[tuple[str, int, list[str]]]]:
    """Each part's stages: a name, a limit and Python's arguments. A rehearsal measures in one process, to be quick."""
    if rehearse:
        names = [name for part in parts for name in PARTS[part] if name not in (*skipped, "estimate", "long")]
        stages = {name: others[name] for name in names if name in others}
        if measuring := [name for name in names if name not in others]:
            stages["timings"] = [*MEASURE, "--tiny", *measuring]
        yield [(name, REHEARSAL_SECONDS, arguments) for name, arguments in stages.items()]
        return
    for part in parts:
        left_out = skipped if part == parts[0] else [*skipped, "build"]
        limits = {name: limit for name, limit in PARTS[part].items() if name not in left_out}
        yield [(name, limit, others.get(name) or [*MEASURE, name]) for name, limit in limits.items()]


class Record:
    """Owns the JSON file, which is whole after every line that a stage prints. docs/gpu.md describes it."""

    def __init__(self, path: Path, rehearsal: bool, stages: list[str]) -> None:
        self.path, self.figures = path, list[dict[str, Any]]()
        self.stages: dict[str, Any] = {name: {"outcome": "not reached", "seconds": 0, "output": []} for name in stages}
        self._head = {"format": FORMAT, "started": datetime.now(UTC).isoformat("T", "seconds"), "rehearsal": rehearsal}
        path.parent.mkdir(parents=True, exist_ok=True)
        self.save()

    def update(self, stage: str, **fields: Any) -> None:
        self.stages[stage] |= fields
        self.save()

    def add_line(self, stage: str, line: str) -> None:
        if line.startswith('{"stage": '):
            self.figures.append(json.loads(line))
        else:
            self.stages[stage]["output"].append(line)
            print(line, flush=True)
        self.save()

    def save(self) -> None:
        unfinished = self.path.with_name(self.path.name + ".part")
        text = json.dumps(self._head | {"stages": self.stages, "figures": self.figures}, indent=1)
        unfinished.write_text(text + "\n", "utf-8")
        unfinished.replace(self.path)


def run_stage(name: str, arguments: list[str], limit: float, record: Record, **place: Any) -> None:
    """`place` has the folder and the environment."""
    print(f"\n== {name} ==", flush=True)
    record.update(name, outcome="running")
    start, command = time.monotonic(), [sys.executable, "-u", *arguments]
    with Popen(command, stdout=PIPE, stderr=STDOUT, errors="replace", start_new_session=True, **place) as process:

        def stop() -> None:  # with its workers, which would keep the pipe open and the GPU's memory taken
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        (timer := threading.Timer(limit, stop)).start()
        try:
            for line in process.stdout or ():
                record.add_line(name, line.rstrip())
            status = process.wait()
        finally:
            timer.cancel()
            stop()
    seconds = time.monotonic() - start
    failure = "FAILED by running out of time" if seconds >= limit else f"FAILED with status {status}"
    record.update(name, outcome=failure if status else "passed", seconds=round(seconds, 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", type=int, choices=PARTS, help="run only this one")
    parser.add_argument("--rehearse", action="store_true", help="run at tiny size, on the CPU if there is no GPU")
    parser.add_argument("--wheels", nargs="*", default=[], help="wheels that the machine lacks, such as nltk's")
    parser.add_argument("--skip", nargs="*", default=[], choices=[*PARTS[1] | PARTS[2]], help="stages to leave out")
    default = Path("bench-results", "gpu", f"{datetime.now():%Y%m%d-%H%M%S}.json")
    parser.add_argument("-o", "--output", type=Path, default=default, help="a new JSON file")
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists already")

    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PATH": path, "OMP_NUM_THREADS": "2"}
    environment.pop("TRITON_INTERPRET", None)
    if not args.rehearse:
        environment["FAITHSUM_REQUIRE_GPU"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        for name in ("benchmarks", "tests"):  # away from the checkout, so that the fresh build is what they import
            shutil.copytree(ROOT / name, Path(folder, name))
        others = commands(Path(folder), args.rehearse, args.wheels)
        parts = list(plan([args.part] if args.part else [*PARTS], args.skip, others, args.rehearse))
        record = Record(args.output, args.rehearse, [name for stages in parts for name, _, _ in stages])
        for stages in parts:
            end = time.monotonic() + (REHEARSAL_SECONDS if args.rehearse else PART_SECONDS)
            for name, limit, arguments in stages:
                if (left := end - time.monotonic()) > 0:
                    run_stage(name, arguments, min(limit, left), record, cwd=folder, env=environment)
    print(f"\n== all stages, as in {record.path} ==")
    for name, stage in record.stages.items():
        print(f"{name}: {stage['outcome']}" + (f" in {stage['seconds']:.0f} s" if stage["seconds"] else ""))
    return int(any(stage["outcome"] != "passed" for stage in record.stages.values()))


if __name__ == "__main__":
    sys.exit(main())
