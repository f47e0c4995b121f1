"""Runs a forward pass. A decoding step is padded into fixed buffers, so that one recording serves many steps."""

import logging
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.engine.sampler import Choices, filled, marks_of
from faithsum_fast.kvcache.budget import Footprint
from faithsum_fast.models.base import Cross, ForwardBatch, Model
from faithsum_fast.ops.attention import piece_rows
from faithsum_fast.ops.attention_plan import PIECE_SENTENCES, AttentionPlan, Tables
from faithsum_fast.ops.backend import TRITON, TWIN, backend_for, upload
from faithsum_fast.ops.layer_steps import NO_SLOT
from faithsum_fast.ops.recording import CaptureError, Forward, GraphRecorder, TapeRecorder, rerun
from faithsum_fast.ops.vocabulary import Pairs, contrast_and_pick

ALIGNMENT = 4  # numbers; Triton compiles a kernel again for an address that is not a multiple of 16 bytes
MOST_RECORDINGS = 192  # past this, the least recently used one goes
_TABLES = Tables._fields[:-1]
_NO_HEAD_WEIGHTS = np.zeros((0, 0, 0), np.int32)

Name = tuple[str, str]  # `batch`, `decode`, `cross` or `pick`, and one of its arrays
Recorder = Callable[[Forward], tuple[Tensor, Forward]]

_log = logging.getLogger("faithsum_fast")


@dataclass
class Step(ForwardBatch):
    """A forward pass, and the picking that a graph may take in."""

    awaited: Tensor | None = None  # the last step's tokens, if placeholders stand for them
    choices: Choices | None = None
    picked: Tensor | None = None  # [choices or more], if the recording has picked them


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def bucket(rows: int, device: torch.device) -> int:
    """The rows that a step is padded to. A GPU hardly notices the first few; Triton's interpreter pays for each."""
    return _round_up(rows, 2 if device.type != "cuda" else 16 if rows <= 32 else 32 if rows <= 128 else 64)


class _Inputs:
    """All that changes from one decoding step to the next, as int32 arrays on the host."""

    def __init__(self, batch: Step, rows: int, piece_rows: int, vocabulary: int) -> None:
        assert batch.decode_plan is not None
        self.batch, self.rows, self.piece_rows = batch, rows, piece_rows
        self.plans = {"decode": batch.decode_plan} | ({"cross": batch.cross.plan} if batch.cross else {})
        own = {"tokens": batch.tokens.numpy(), "positions": batch.positions.numpy(), "slots": batch.slots.array}
        self.arrays: dict[Name, np.ndarray] = {("batch", name): array for name, array in own.items()}
        if (choices := batch.choices) is not None:
            own = {"pairs": choices.pairs, "rules": choices.pick_rules().view(np.int32)}
            self.arrays |= {("pick", name): array for name, array in own.items()}
            self.arrays["pick", "marked"] = choices.marked(vocabulary)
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
        if part == "pick":  # a penalty marks one more token in each step
            return 2 * self.rows + 4 * length if array == "marked" else self.rows, *rest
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
            awaited=None,
            choices=None,
        )
        self.batch.slots.tensor, self.batch.mass = fixed["batch", "slots"], _new_mass(self.batch)
        self._forward: Forward = partial(model.forward, self.batch)
        self._with_tokens = [self.batch.tokens]
        if inputs.batch.choices is not None:
            pairs, rules = Pairs([(0, 0)], model.device), fixed["pick", "rules"].view(torch.float32)
            pairs.tensor = fixed["pick", "pairs"]
            self._forward = partial(_forward_and_pick, model, self.batch, pairs, rules, fixed["pick", "marked"])
            self._with_tokens.append(fixed["pick", "marked"])
        self._recorded = False

    def fits(self, inputs: _Inputs) -> bool:
        return all(self._plans[part].mass_width >= plan.mass_width for part, plan in inputs.plans.items()) and all(
            len(self._arrays[name]) >= len(array) and self._arrays[name].shape[1:] == array.shape[1:]
            for name, array in inputs.arrays.items()
        )

    def run(self, inputs: _Inputs, record: Recorder | None) -> Tensor:
        for name, array in inputs.arrays.items():
            self._arrays[name][: len(array)] = array
            self._arrays[name][len(array) :] = NO_SLOT if name == ("batch", "slots") else 0
        # Pinning takes a copy, so the next step may change the arrays before the device has read these.
        self._buffer.copy_(self._host.pin_memory() if self._buffer.is_cuda else self._host, non_blocking=True)
        for numbers in self._with_tokens if inputs.batch.awaited is not None else ():
            numbers.copy_(filled(numbers, inputs.batch.awaited))
        if self.batch.mass is not None:
            self.batch.mass.zero_()
        if self._recorded or record is None:
            return self._forward()
        hidden, self._forward = record(self._forward)
        self._recorded = True
        return hidden


def _forward_and_pick(model: Model, step: Step, pairs: Pairs, rules: Tensor, marked: Tensor) -> Tensor:
    logits = model.logits(hidden := model.forward(step))
    step.picked, _ = contrast_and_pick(logits, pairs, rules, marks_of(marked, len(rules), logits))
    return hidden


class Recordings:
    """Owns the recorded forward passes. Steps with prefill, or of more than `most_rows` rows, are not recorded."""

    def __init__(self, model: Model, most_rows: int) -> None:
        self._model, self._most_rows, self._capacity = model, most_rows if model.capturable else 0, 0
        self._recordings: dict[Hashable, _Recording] = {}  # least recently used first
        self._tapes, self._most_bytes = TapeRecorder(), Footprint.of(model).graph_bytes(most_rows)
        self._graphs = GraphRecorder(model.device) if model.device.type == "cuda" else None

    def follow(self, capacity: int) -> None:
        """A recording holds the pool's addresses, which change with its capacity.

        Graphs also go when they outgrow their share of the budget, since a larger one cannot reuse smaller blocks.
        """
        outgrown = self._graphs and self._graphs.nbytes > self._most_bytes and len(self._recordings) > 1
        if capacity != self._capacity or outgrown:
            self._capacity = capacity
            self._drop()

    def forward(self, batch: Step) -> tuple[Step, Tensor]:
        """Takes a batch whose tokens and positions are on the host. Returns it as it ran, and its final states.

        Both may have more rows than were asked for, and hold only until the next call.
        """
        backend = backend_for(self._model.device)
        recordable = backend == TRITON or (backend != TWIN and self._model.tapeable)
        if batch.prefill_plan or batch.reads > self._most_rows or batch.by_head is not None or not recordable:
            return self._eagerly(batch)
        try:
            return self._replay(batch, backend)
        except CaptureError as error:
            _log.warning("A CUDA graph could not be captured (%s). Going on without graphs, more slowly.", str(error))
        self._most_rows = 0
        self._drop()  # outside the handler, whose traceback holds the graph's tensors
        return self._eagerly(batch)

    def _replay(self, batch: Step, backend: str) -> tuple[Step, Tensor]:
        model, padded = self._model, backend == TRITON
        rows = bucket(batch.reads, model.device) if padded else batch.reads
        batch = batch if padded else replace(batch, choices=None)  # launching costs the CPU nothing
        inputs = _Inputs(batch, rows, piece_rows(backend, model.dtype, model.config.head_dim), model.config.vocabulary)
        if max(batch.slots.end, *(plan.slot_end for plan in inputs.plans.values())) > self._capacity:
            raise ValueError(f"the step uses slots outside a cache of {self._capacity}")
        launch: Sequence[int] = [*inputs.most_entries.values()] if padded else [torch.get_num_threads()]
        layers = [*inputs.plans.values()][-1].pooled_layers, frozenset(batch.early_layers)
        key = backend, rows, *launch, *layers, batch.choices is None
        record: Recorder | None = (self._graphs or rerun) if padded else self._tapes
        if not (recording := self._recordings.pop(key, None)) or not recording.fits(inputs):
            recording = _Recording(inputs, model)
            record = None if padded else record  # kernels must compile and load before a capture
        self._recordings[key] = recording
        if len(self._recordings) > MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        return recording.batch, recording.run(inputs, record)

    def _eagerly(self, batch: Step) -> tuple[Step, Tensor]:
        tokens, positions = (upload(each.numpy(), self._model.device) for each in (batch.tokens, batch.positions))
        batch = replace(batch, tokens=filled(tokens, batch.awaited), positions=positions, mass=_new_mass(batch))
        return batch, self._model.forward(batch)

    def _drop(self) -> None:
        dropped, self._recordings = bool(self._recordings), {}
        if self._graphs and dropped:
            self._graphs.release()


def _new_mass(batch: ForwardBatch) -> Tensor | None:
    plan: AttentionPlan | None = batch.cross.plan if batch.cross else batch.decode_plan
    if plan is None or not plan.mass_width:
        return None
    return torch.zeros(plan.rows, plan.mass_width, dtype=torch.float32, device=plan.device)
