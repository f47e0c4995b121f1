"""All the greedy generations whose prompts are cached. Their state is in csrc/engine/decoding.h."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from faithsum_fast.engine.choosing import Choices
from faithsum_fast.engine.requests import Generate, Generation, Rule
from faithsum_fast.engine.streams import Batch, Stream
from faithsum_fast.ops.attention_plan import HeadSets, NativeReaders
from faithsum_fast.ops.backend import native

_NO_MASS = np.zeros((1, 1), np.float32)


class Decoding:
    """Python meets a generation when it joins and when it ends, and in no step between."""

    def __init__(self) -> None:
        self._state = native.Decoding()
        self._rules: dict[Rule, int] = {}
        self._head_sets = HeadSets()
        self._pooled: set[int] = set()

    @property
    def streams(self) -> int:
        return self._state.lanes

    def add(self, name: int, request: Generate, streams: Sequence[Stream]) -> None:
        """Takes over streams that have all but their prompts' last tokens computed."""
        rule, pooling = request.rule, request.pooling
        first_penalised = 0 if rule.convention == "transformers" else len(request.prompt) - request.written
        if pooling:
            self._pooled.add(name)
        self._state.add(
            id=name,
            lanes=[(each.tokens[-1], each.origin + each.computed, each.lease.spans) for each in streams],
            lookup=native.Lookup(request.prompt, request.draft_hint),
            max_new_tokens=request.max_new_tokens,
            min_new_tokens=request.min_new_tokens,
            rule=self._rules.setdefault(rule, len(self._rules)),
            end_tokens=list(request.end_tokens),
            penalises=rule.penalty != 1,
            penalised=request.prompt[first_penalised:],
            sentences=pooling.sentences if pooling else (),
            head_set=self._head_sets.index(pooling),
        )

    def read(self, batch: Batch) -> Choices | None:
        """Adds every stream's rows to the batch, after all others. Returns the tokens to pick from them."""
        if not self.streams:
            return None
        readers, rows, choices = self._state.read(batch.reads, *batch.guessing)
        batch.end_reads(NativeReaders(readers, self._head_sets), np.stack(rows))
        batch.early_layers.update(layer for rule in self._rules for layer in rule.dola_layers)
        return Choices(list(self._rules), *choices)

    def record(self, picked: Tensor, mass: Tensor | None) -> Iterator[tuple[int, Generation]]:
        """Takes a token for each choice, and the step's mass, both on the CPU. Yields the generations that end."""
        for name, tokens, stopped, own in self._state.record(
            picked.numpy(), _NO_MASS if mass is None else mass.numpy()
        ):
            pooled = torch.from_numpy(own).view(len(tokens), len(own) // len(tokens)) if name in self._pooled else None
            self._pooled.discard(name)
            yield name, Generation(tokens, "stop" if stopped else "length", pooled)
