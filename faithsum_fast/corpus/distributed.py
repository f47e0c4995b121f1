"""Runs a function over batches of rows on Ray Data, and gives its results in input order."""

import logging
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any
from unittest.mock import patch

import numpy as np

from faithsum_fast.errors import FaithsumError, optional_module

WINDOW_BYTES = 2**28  # the most input that is handed to Ray at once; workers start anew for each such window
RETRIES = 3  # how often a batch is tried again when its worker dies

Handler = Callable[[Any], Any]


class _Worker:
    """A Ray actor that owns one handler. Rows travel pickled, so that Ray does not convert them to a table."""

    def __init__(self, start: Callable[[], Handler]) -> None:
        self._start = start
        self._handler: Handler | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"pickled": np.array([self._answer(pickled) for pickled in batch["pickled"]], dtype=object)}

    def _answer(self, pickled: bytes) -> bytes:
        try:
            self._handler = self._handler or self._start()
            return pickle.dumps(self._handler(pickle.loads(pickled)))
        except FaithsumError as error:  # trying again would not help
            return pickle.dumps(error)


@dataclass
class Cluster:
    """A connection to Ray, and how many workers of what size run on it."""

    workers: int
    on_gpus: bool
    threads: int  # of each worker

    @classmethod
    @contextmanager
    def joined(cls, address: str | None, workers: int | None, gpus: bool | None) -> Iterator["Cluster"]:
        """With no address it starts a local Ray. `gpus` None takes them if there are any."""
        # No usage reports. Despite its name, the second variable keeps a local Ray on loopback on Linux too.
        private = {"RAY_USAGE_STATS_ENABLED": "0"} | ({} if address else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
        os.environ.update(private)
        ray = optional_module("ray", "ray", "more than one worker")
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if address:
                ray.init(address, **quiet)
            else:
                # Even with usage reporting off, Ray's API server asks cloud metadata services where it is running.
                with patch("ray._private.node.Node.start_api_server"):
                    cores = max(workers or 1, usable_cores())
                    ray.init("local", num_cpus=cores, include_dashboard=False, **quiet)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise FaithsumError(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {error}") from error
        try:
            yield cls._sized(ray, workers, gpus)
        finally:
            ray.shutdown()

    @classmethod
    def _sized(cls, ray: Any, workers: int | None, gpus: bool | None) -> "Cluster":
        resources = ray.cluster_resources()
        on_gpus = bool(resources.get("GPU")) if gpus is None else gpus
        kind, nodes = "GPU" if on_gpus else "CPU", [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores = [int(node.get("CPU", 0)) for node in nodes if node.get(kind)]
        count, have = workers or (int(resources.get(kind, 0)) if on_gpus else len(cores)), int(resources.get(kind, 0))
        if not 0 < count <= have:
            raise FaithsumError(f"Ray has {have} {kind}s, too few for {count or 1} workers")
        return cls(count, on_gpus, max(1, min(cores) // -(-count // len(cores))))

    def map(self, start: Callable[[], Handler], items: Iterable[Any]) -> Iterator[Any]:
        """The results for the items, in order. Each worker calls `start` once, to get the function that it applies."""
        import ray.data

        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        # Without `max_task_retries`, a batch that kills its worker is tried for ever. Ray 2.64 is to drop it.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        for window in _windows(map(pickle.dumps, items)):
            blocks = ray.data.from_items([{"pickled": each} for each in window], override_num_blocks=len(window))
            results = blocks.map_batches(
                _Worker,
                batch_size=None,
                fn_constructor_args=(start,),
                compute=ray.data.ActorPoolStrategy(size=min(self.workers, len(window))),
                num_cpus=1 if self.on_gpus else self.threads,
                num_gpus=int(self.on_gpus),
                max_task_retries=RETRIES,
            )
            try:
                for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
                    for answer in map(pickle.loads, batch["pickled"]):
                        if isinstance(answer, FaithsumError):
                            raise answer
                        yield answer
            except ray.exceptions.RayError as error:
                raise FaithsumError(f"a batch failed on Ray: {error}") from error


def usable_cores() -> int:
    """Ray's count, which knows a container's quota, unless this process is pinned to fewer cores."""
    from ray._private.utils import get_num_cpus

    count = int(get_num_cpus(override_docker_cpu_warning=True))
    return min(count, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else count


def batches(items: Iterable[Any], size: int) -> Iterator[Sequence[Any]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def _windows(items: Iterable[bytes]) -> Iterator[list[bytes]]:
    window, size = list[bytes](), 0
    for item in items:
        window.append(item)
        if (size := size + len(item)) >= WINDOW_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window
