"""Runs a step's forward pass. A decoding step is padded into fixed buffers, so that one recording serves many."""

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
_NO_HEAD_WEIGHTS = np.zeros((0, 0, 0), np.int32)

Recorder = Callable[[Forward], tuple[Tensor, Forward]]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def bucket(rows: int, device: torch.device) -> int:
    """The rows that a step is padded to. A GPU hardly notices the first few; Triton's interpreter pays for each."""
    return _round_up(rows, 2 if device.type != "cuda" else 16 if rows <= 32 else 32 if rows <= 128 else 64)


class _Inputs:
    """All that changes from one decoding step to the next, as int32 arrays on the host."""

    def __init__(self, step: ForwardBatch, rows: int, piece_rows: int) -> None:
        assert step.decode_plan is not None
        self.step, self.rows, self.piece_rows = step, rows, piece_rows
        self.plans = [step.decode_plan, step.cross.plan] if step.cross else [step.decode_plan]
        self.arrays = [step.tokens.numpy(), step.positions.numpy(), step.slots.array]
        self.most_entries: list[int] = []
        for plan in self.plans:
            tables, most_entries = plan.host_tables(piece_rows)
            self.arrays += [*tables, plan.host_head_weights.view(np.int32) if plan.mass_width else _NO_HEAD_WEIGHTS]
            # The kernel's tile is a power of two of (query, head) pairs, and at least 16.
            group = plan.heads // plan.kv_heads
            self.most_entries.append(max(16, 1 << (most_entries * group - 1).bit_length()) // group)

    def roomy_shapes(self) -> list[tuple[int, ...]]:
        """With room for the tables to grow as the streams do."""
        shapes: list[tuple[int, ...]] = [(self.rows,)] * 3
        for first in range(3, len(self.arrays), 7):
            *tables, head_weights = self.arrays[first : first + 7]
            sizes = [16 + len(table) * self.rows * 5 // (4 * self.step.reads) for table in tables]
            sizes[Tables._fields.index("rows")] = self.rows
            shapes += [(size, *table.shape[1:]) for size, table in zip(sizes, tables, strict=True)]
            shapes.append(head_weights.shape)
        return shapes


class _Recording:
    """A forward pass on fixed buffers, which one copy from the host fills."""

    def __init__(self, inputs: _Inputs, model: Model) -> None:
        shapes, step = inputs.roomy_shapes(), inputs.step
        starts = list(accumulate((_round_up(prod(shape), ALIGNMENT) for shape in shapes), initial=0))
        self._host = torch.empty(starts[-1], dtype=torch.int32, device="cpu")
        self._buffer = torch.empty_like(self._host, device=model.device)

        def views(buffer: Tensor) -> list[Tensor]:
            return [buffer[at : at + prod(shape)].view(shape) for at, shape in zip(starts, shapes, strict=False)]

        self._arrays = [view.numpy() for view in views(self._host)]
        slots = copy(step.slots)
        tokens, positions, slots.tensor, *rest = views(self._buffer)
        plans = []
        for plan, most_entries in zip(inputs.plans, inputs.most_entries, strict=True):
            tables, head_weights, rest = Tables._make([*rest[:6], most_entries]), rest[6], rest[7:]
            width = _round_up(plan.mass_width, PIECE_SENTENCES)
            plans.append(plan.fixed(inputs.piece_rows, tables, head_weights.view(torch.float32), width))
        self._plans, cross = plans, Cross(plans[1], []) if step.cross else None
        self.step = replace(step, tokens=tokens, positions=positions, slots=slots, decode_plan=plans[0], cross=cross)
        self.step.mass = _new_mass(plans[-1])
        self._forward: Forward = partial(model.forward, self.step)
        self._recorded = False

    def fits(self, inputs: _Inputs) -> bool:
        return all(
            ours.mass_width >= its.mass_width for ours, its in zip(self._plans, inputs.plans, strict=True)
        ) and all(
            len(room) >= len(array) and room.shape[1:] == array.shape[1:]
            for room, array in zip(self._arrays, inputs.arrays, strict=True)
        )

    def run(self, inputs: _Inputs, record: Recorder) -> Tensor:
        for index, (room, array) in enumerate(zip(self._arrays, inputs.arrays, strict=True)):
            room[: len(array)] = array
            room[len(array) :] = NO_SLOT if index == 2 else 0
        # Pinning takes a copy, so the next step may change the arrays before the device has read these.
        self._buffer.copy_(self._host.pin_memory() if self._buffer.is_cuda else self._host, non_blocking=True)
        if self.step.mass is not None:
            self.step.mass.zero_()
        if self._recorded:
            return self._forward()
        hidden, self._forward = record(self._forward)
        self._recorded = True
        return hidden


class Replayer:
    def __init__(self, model: Model, most_rows: int) -> None:
        """Steps of more than `most_rows` rows, and those with prefill, are not recorded."""
        self._model, self._most_rows = model, most_rows if model.capturable else 0
        self._recordings: dict[Hashable, _Recording] = {}
        self._seen: set[Hashable] = set()
        self._capacity = 0
        self._native: Recorder = GraphRecorder(model.device) if model.device.type == "cuda" else TapeRecorder()

    def forward(self, step: ForwardBatch) -> tuple[ForwardBatch, Tensor]:
        """Takes a step whose tokens and positions are on the host. Returns it as it ran, and its final states.

        Both may have more rows than were asked for, and hold only until the next call.
        """
        model, backend = self._model, backend_for(self._model.device)
        recordable = backend == TRITON or (backend != TWIN and model.tapeable)
        if step.prefill_plan or step.reads > self._most_rows or step.by_head is not None or not recordable:
            return self._eagerly(step)
        padded, capacity = backend == TRITON, step.keys[0].shape[1]
        if capacity != self._capacity:  # the cache has moved
            self._recordings.clear()
            self._capacity = capacity
        rows = bucket(step.reads, model.device) if padded else step.reads
        inputs = _Inputs(step, rows, piece_rows(backend, model.dtype, model.config.head_dim))
        if max(step.slots.end, *(plan.slot_end for plan in inputs.plans)) > capacity:
            raise ValueError(f"the step uses slots outside a cache of {capacity}")
        launch: Sequence[int] = inputs.most_entries if padded else [torch.get_num_threads()]
        key = backend, rows, *launch, inputs.plans[-1].pooled_layers, frozenset(step.early_layers)
        if padded and key not in self._seen:  # kernels compile and load outside a capture
            self._seen.add(key)
            return self._eagerly(step)
        if key not in self._recordings or not self._recordings[key].fits(inputs):
            self._recordings[key] = _Recording(inputs, model)
        recording = self._recordings[key]
        return recording.step, recording.run(inputs, rerun if padded and model.device.type != "cuda" else self._native)

    def _eagerly(self, step: ForwardBatch) -> tuple[ForwardBatch, Tensor]:
        tokens, positions = (upload(each.numpy(), self._model.device) for each in (step.tokens, step.positions))
        pooled = step.cross.plan if step.cross else step.decode_plan
        step = replace(step, tokens=tokens, positions=positions, mass=_new_mass(pooled) if pooled else None)
        return step, self._model.forward(step)


def _new_mass(plan: AttentionPlan) -> Tensor | None:
    return torch.zeros(plan.rows, plan.mass_width, dtype=torch.float32, device=plan.device) if plan.mass_width else None
