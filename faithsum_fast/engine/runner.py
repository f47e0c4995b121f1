"""Runs a batch on the model: the forward pass, then the sampler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from faithsum_fast.engine.batch import BatchBuilder, StepOutput
from faithsum_fast.engine.config import EngineConfig
from faithsum_fast.engine.replay import Recordings, Step
from faithsum_fast.engine.sampler import Sampler, log_odds
from faithsum_fast.kvcache.budget import Footprint
from faithsum_fast.kvcache.pool import KVPool
from faithsum_fast.models.base import Cross, Model
from faithsum_fast.ops.attention_plan import AttentionPlan, NativeReaders, Reader
from faithsum_fast.ops.buffers import BufferPool
from faithsum_fast.ops.layer_steps import Slots


class ModelRunner:
    """Owns all that lies on the device between steps: the pool of keys and values, buffers and recordings."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._model, self.config, self.pool = model, config, KVPool(model)
        self._buffers, self._recordings = BufferPool(), Recordings(model, config.recorded_rows)
        self._picked: Tensor | None = None  # the last step's tokens, for the placeholders of the next
        self._arrived: torch.cuda.Event | None = None  # on a GPU, when that step's output is on the host

    @property
    def graph_bytes(self) -> int:
        """What the budget sets aside for CUDA graphs."""
        footprint = Footprint.of(self._model)
        return footprint.graph_bytes(self.config.recorded_rows) if footprint.on_gpu and self._model.capturable else 0

    def run(self, batch: BatchBuilder, slots: int, most_slots: int) -> Callable[[], StepOutput]:
        """Starts a step in the pool's first `slots`, and never waits for the device. Returns what does wait."""
        model, pool, logit_rows = self._model, self.pool, self.config.logit_rows
        stream = torch.cuda.current_stream(model.device) if model.device.type == "cuda" else None
        with self.on_device():
            if stream is not None and self._arrived:  # a thread with another stream may have started the last step
                stream.wait_event(self._arrived)
            pool.reserve(slots, most_slots, generous=not self.config.after_oom)
            self._recordings.follow(pool.capacity)
            if batch.new_sources:
                model.encode(batch.new_sources, pool.keys, pool.values)
            if len(batch.copies):
                pool.copy(batch.copies)
            if (planned := self._forward_batch(batch)) is None:
                return StepOutput
            ran, hidden = self._recordings.forward(planned)
            logits = partial(model.step_logits, ran, hidden)
            sampler = Sampler(model, logits, ran.early, logit_rows, planned.awaited)
            tokens, logprobs, count = None, None, 0 if batch.inside is None else len(batch.inside.pairs)
            if batch.inside is not None:
                tokens, logprobs = sampler.tokens(batch.inside) if ran.picked is None else (ran.picked[:count], None)
                self._picked = tokens.clamp(min=0) if self.config.overlap else None  # NOT_FINITE is no token
            tokens, logprobs, mass = map(self._download, (tokens, logprobs, ran.mass))
            arrived = self._arrived = None if stream is None else stream.record_event()

        @self.on_device()
        def collect() -> StepOutput:
            if arrived and planned.reads:
                arrived.synchronize()
            return StepOutput(
                tokens=None if tokens is None else tokens.cpu(),
                logprobs=None if logprobs is None else logprobs.cpu(),
                picks=()
                if batch.outside is None
                else sampler.picks(batch.outside, batch.best_tokens, batch.log_totals),
                log_odds=log_odds(logits, list(batch.targets), list(batch.targets.values()), logit_rows)
                if batch.targets
                else None,
                mass=None if mass is None else mass.cpu(),
                by_head=ran.by_head,
                gates=None if ran.cross is None or ran.cross.gates is None else ran.cross.gates.tolist(),
            )

        return collect

    def shrink(self, slots: int) -> None:
        """Gives back the activation buffers, and the pool past its first slots."""
        self._buffers = BufferPool()
        with self.on_device():
            self.pool.shrink(slots)
        self._recordings.follow(self.pool.capacity)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        with torch.inference_mode(), self._buffers.in_use():
            yield

    def _download(self, tensor: Tensor | None) -> Tensor | None:
        """Queues a copy, so that the next step neither overwrites the tensor nor has to end before it is read."""
        if tensor is not None and tensor.is_cuda:
            return tensor.to("cpu", non_blocking=True)
        return tensor.clone() if tensor is not None and self.config.overlap else tensor

    def _forward_batch(self, batch: BatchBuilder) -> Step | None:
        """None if encoding sources was all there was to do."""
        config, device, (tokens, positions, slots) = self._model.config, self._model.device, batch.inputs()
        if not len(tokens):
            return None

        def plan(readers: list[Reader], rest: NativeReaders | None = None) -> AttentionPlan | None:
            families = [[reader] for reader in readers]
            return AttentionPlan(families, config.heads, config.kv_heads, device, rest) if readers or rest else None

        cross, choices = plan([reader for _, reader in batch.cross]), batch.inside or batch.outside
        sources = [source for source, reader in batch.cross for _ in range(reader.queries)]
        # A graph holds the logits of all its rows at once.
        in_graph = batch.inside and batch.inside.fixed and len(tokens) <= self.config.logit_rows
        return Step(
            tokens=torch.from_numpy(tokens),
            positions=torch.from_numpy(positions),
            slots=Slots(slots, device),
            keys=self.pool.keys,
            values=self.pool.values,
            decode_plan=plan([chunk.reader for chunk in batch.scored], batch.decoding),
            prefill_plan=plan([chunk.reader for chunk in batch.prefill]),
            early_layers={layer for rule in choices.rules for layer in rule.dola_layers} if choices else (),
            cross=Cross(cross, sources) if cross else None,
            by_head=[] if batch.by_head else None,
            awaited=self._picked if batch.has_placeholders else None,
            choices=batch.inside if in_graph else None,
        )
