"""Where results come from: an engine in this process, or one in each worker of a Ray."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from faithsum_fast.corpus.distributed import Cluster, batches
from faithsum_fast.kvcache.budget import Budget, host_memory, refuse_past
from faithsum_fast.methods.preparing import PreparedMethod
from faithsum_fast.models.loading import choose_device
from faithsum_fast.models.pretrained import load_model
from faithsum_fast.options import Options
from faithsum_fast.results.summary import Summary
from faithsum_fast.summarizer import Summarizer, owning, prepare_method

ROWS_AT_ONCE = {False: 32, True: 512}  # for a worker, by whether it has a GPU


class ResultSource(NamedTuple):
    """Turns rows into results, in this process or on Ray."""

    settings: Callable[[], dict[str, Any]]  # as its results record them
    results: Callable[[Iterable[Any], int], Iterator[Summary]]  # from rows, and the number of the first


def loaded_within(
    budget: Budget,
    model: str,
    dtype: str | None,
    device: str | None,
    revision: str | None,
    quantize: str | None,
    draft_model: str | None = None,
) -> Summarizer:
    """Refuses from the config alone a model that the budget cannot hold."""

    def check_size(weights: int, loading: int) -> None:
        total, others = budget.resolve(choose_device(device), 0)
        needs = others | {"weights": weights, "loading them": loading}
        refuse_past(total, needs, "the model", "use a smaller model or dtype")

    return owning(load_model(model, dtype, device, revision, quantize, check_size), Summarizer, draft_model, check_size)


@dataclass(frozen=True)
class RunSpec:
    """The model and the options of a run over a corpus: all that a worker needs to set itself up."""

    model: str
    dtype: str | None
    device: str | None
    options: Options
    revision: str | None = None
    quantize: str | None = None
    draft_model: str | None = None

    def load(self, sharers: int = 1) -> PreparedMethod:
        """The process is ours, so the budget covers all of it. By default, workers on one machine split its memory."""
        budget = replace(self.options.memory, whole_process=True)
        if budget.given is None and sharers > 1:
            budget = replace(budget, given=int(0.7 * host_memory() / sharers))
        summarizer = loaded_within(
            budget, self.model, self.dtype, self.device, self.revision, self.quantize, self.draft_model
        )
        return prepare_method(summarizer, replace(self.options, memory=budget))

    @contextmanager
    def started(self, workers: int | None, address: str | None) -> Iterator[ResultSource]:
        if workers is None and address is None:
            method = self.load()
            yield ResultSource(lambda: method.record, method.results)
            return
        gpus = None if self.device is None else self.device.startswith("cuda")
        with Cluster.joined(address, workers, gpus) as cluster:
            on_ray = partial(
                cluster.map, partial(_start, replace(self, device="cuda" if cluster.on_gpus else "cpu"), cluster)
            )
            size = self.options.batch_size or ROWS_AT_ONCE[cluster.on_gpus]

            def results(rows: Iterable[Any], first: int) -> Iterator[Summary]:
                return chain.from_iterable(on_ray(batches(enumerate(rows, first), size)))

            yield ResultSource(lambda: next(iter(list(on_ray([None])))), results)


def _start(spec: RunSpec, cluster: Cluster) -> Callable[[Any], Any]:
    """In a worker. It answers numbered rows with their results, and None with the settings."""
    import ray

    torch.set_num_threads(cluster.threads)
    node = next(each for each in ray.nodes() if each["NodeID"] == ray.get_runtime_context().get_node_id())
    method = spec.load(1 if cluster.on_gpus else min(cluster.workers, int(node["Resources"]["CPU"]) // cluster.threads))

    def answer(batch: Sequence[tuple[int, Any]] | None) -> Any:
        return method.record if batch is None else list(method.again().results([row for _, row in batch], batch[0][0]))

    return answer
