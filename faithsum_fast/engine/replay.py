"""Runs a forward pass. A decoding step is padded into fixed buffers, so that one recording serves many steps."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.models.base import Cross, ForwardBatch, Model
from faithsum_fast.ops.attention import piece_rows
from faithsum_fast.ops.attention_plan import PIECE_SENTENCES, AttentionPlan, Tables
from faithsum_fast.ops.backend import TRITON, TWIN, backend_for, upload
from faithsum_fast.ops.layer_steps import NO_SLOT
from faithsum_fast.ops.recording import Forward, GraphRecorder, TapeRecorder, rerun

ALIGNMENT = 4  # numbers; Triton compiles a kernel again for an address that is not a multiple of 16 bytes
MOST_RECORDINGS = 192  # past this, the least recently used one goes
_TABLES = Tables._fields[:-1]
_NO_HEAD_WEIGHTS = np.zeros((0, 0, 0), np.int32)

Name = tuple[str, str]  # `batch`, `decode` or `cross`, and one of its arrays
Recorder = Callable[[Forward], tuple[Tensor, Forward]]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def bucket(rows: int, device: torch.device) -> int:
    """The rows that a step is padded to. A GPU hardly notices the first few; Triton's interpreter pays for each."""
    return _round_up(rows, 2 if device.type != "cuda" else 16 if rows <= 32 else 32 if rows <= 128 else 64)


class _Inputs:
    """All that changes from one decoding step to the next, as int32 arrays on the host."""

    def __init__(self, batch: ForwardBatch, rows: int, piece_rows: int) -> None:
        assert batch.decode_plan is not None
        self.batch, self.rows, self.piece_rows = batch, rows, piece_rows
        self.plans = {"decode": batch.decode_plan} | ({"cross": batch.cross.plan} if batch.cross else {})
        own = {"tokens": batch.tokens.numpy(), "positions": batch.positions.numpy(), "slots": batch.slots.array}
        self.arrays: dict[Name, np.ndarray] = {("batch", name): array for name, array in own.items()}
        self.most_entries: dict[str, int] = {}
        for part, plan in self.plans.items():
            tables, most_entries = plan.host_tables(piece_rows)
            self.arrays |= {(part, name): table for name, table in zip(_TABLES, tables, strict=True)}
            self.arrays[part, "heads"] = plan.host_head_weights.view(np.int32) if plan.mass_width else _NO_HEAD_WEIGHTS
            # The kernel's tile is a power of two of (query, head) pairs, and at least 16.
            group = plan.heads // plan.kv_heads
            self.most_entries[part] = max(16, 1 << (most_entries * group - 1).bit_length()) // group

    def roomy_shape(self, name: Name) -> tuple[int, ...]:
        """With room for a table to grow as the sequences do."""
        (part, array), (length, *rest) = name, self.arrays[name].shape
        roomy = 16 + length * self.rows * 5 // (4 * self.batch.reads)
        return self.rows if part == "batch" or array == "rows" else length if array == "heads" else roomy, *rest


class _Recording:
    """A forward pass on fixed buffers, which one copy from the host fills."""

    def __init__(self, inputs: _Inputs, model: Model) -> None:
        shapes = {name: inputs.roomy_shape(name) for name in inputs.arrays}
        *starts, size = accumulate((_round_up(prod(shape), ALIGNMENT) for shape in shapes.values()), initial=0)
        self._host = torch.empty(size, dtype=torch.int32, device="cpu")
        self._buffer = torch.empty_like(self._host, device=model.device)
        on_host, fixed = (
            {
                name: buffer[at : at + prod(shapes[name])].view(shapes[name])
                for name, at in zip(shapes, starts, strict=True)
            }
            for buffer in (self._host, self._buffer)
        )
        self._arrays, self._plans = {name: view.numpy() for name, view in on_host.items()}, {}
        for part, plan in inputs.plans.items():
            tables = Tables(**{name: fixed[part, name] for name in _TABLES}, most_entries=inputs.most_entries[part])
            weights, width = fixed[part, "heads"].view(torch.float32), _round_up(plan.mass_width, PIECE_SENTENCES)
            self._plans[part] = plan.fixed(inputs.piece_rows, tables, weights, width)
        self.batch = replace(
            inputs.batch,
            tokens=fixed["batch", "tokens"],
            positions=fixed["batch", "positions"],
            slots=copy(inputs.batch.slots),
            decode_plan=self._plans["decode"],
            cross=Cross(self._plans["cross"], []) if "cross" in self._plans else None,
        )
        self.batch.slots.tensor, self.batch.mass = fixed["batch", "slots"], _new_mass(self.batch)
        self._forward: Forward = partial(model.forward, self.batch)
        self._recorded = False

    def fits(self, inputs: _Inputs) -> bool:
        return all(self._plans[part].mass_width >= plan.mass_width for part, plan in inputs.plans.items()) and all(
            len(self._arrays[name]) >= len(array) and self._arrays[name].shape[1:] == array.shape[1:]
            for name, array in inputs.arrays.items()
        )

    def run(self, inputs: _Inputs, record: Recorder) -> Tensor:
        for name, array in inputs.arrays.items():
            self._arrays[name][: len(array)] = array
            self._arrays[name][len(array) :] = NO_SLOT if name == ("batch", "slots") else 0
        # Pinning takes a copy, so the next step may change the arrays before the device has read these.
        self._buffer.copy_(self._host.pin_memory() if self._buffer.is_cuda else self._host, non_blocking=True)
        if self.batch.mass is not None:
            self.batch.mass.zero_()
        if self._recorded:
            return self._forward()
        hidden, self._forward = record(self._forward)
        self._recorded = True
        return hidden


class Recordings:
    """Owns the recorded forward passes. Steps with prefill, or of more than `most_rows` rows, are not recorded."""

    def __init__(self, model: Model, most_rows: int) -> None:
        self._model, self._most_rows, self._capacity = model, most_rows if model.capturable else 0, 0
        self._recordings: dict[Hashable, _Recording] = {}  # least recently used first
        self._seen: set[Hashable] = set()
        self._native: Recorder = GraphRecorder(model.device) if model.device.type == "cuda" else TapeRecorder()

    def follow(self, capacity: int) -> None:
        """A recording holds the pool's addresses, which change with its capacity."""
        if capacity != self._capacity:
            self._recordings, self._capacity = {}, capacity

    def forward(self, batch: ForwardBatch) -> tuple[ForwardBatch, Tensor]:
        """Takes a batch whose tokens and positions are on the host. Returns it as it ran, and its final states.

        Both may have more rows than were asked for, and hold only until the next call.
        """
        model, backend = self._model, backend_for(self._model.device)
        recordable = (padded := backend == TRITON) or (backend != TWIN and model.tapeable)
        if batch.prefill_plan or batch.reads > self._most_rows or batch.by_head is not None or not recordable:
            return self._eagerly(batch)
        rows = bucket(batch.reads, model.device) if padded else batch.reads
        inputs = _Inputs(batch, rows, piece_rows(backend, model.dtype, model.config.head_dim))
        if max(batch.slots.end, *(plan.slot_end for plan in inputs.plans.values())) > self._capacity:
            raise ValueError(f"the step uses slots outside a cache of {self._capacity}")
        launch: Sequence[int] = [*inputs.most_entries.values()] if padded else [torch.get_num_threads()]
        key = backend, rows, *launch, [*inputs.plans.values()][-1].pooled_layers, frozenset(batch.early_layers)
        if padded and key not in self._seen:  # kernels must compile and load outside a capture
            self._seen.add(key)
            return self._eagerly(batch)
        if not (recording := self._recordings.pop(key, None)) or not recording.fits(inputs):
            recording = _Recording(inputs, model)
        self._recordings[key] = recording
        if len(self._recordings) > MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        return recording.batch, recording.run(inputs, rerun if padded and model.device.type != "cuda" else self._native)

    def _eagerly(self, batch: ForwardBatch) -> tuple[ForwardBatch, Tensor]:
        tokens, positions = (upload(each.numpy(), self._model.device) for each in (batch.tokens, batch.positions))
        batch = replace(batch, tokens=tokens, positions=positions, mass=_new_mass(batch))
        return batch, self._model.forward(batch)


def _new_mass(batch: ForwardBatch) -> Tensor | None:
    plan: AttentionPlan | None = batch.cross.plan if batch.cross else batch.decode_plan
    if plan is None or not plan.mass_width:
        return None
    return torch.zeros(plan.rows, plan.mass_width, dtype=torch.float32, device=plan.device)
