"""How much work a run takes on at once, and how much of a step goes to guesses."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from faithsum_fast.errors import FaithsumError
from faithsum_fast.kvcache.budget import Budget, Footprint, format_size
from faithsum_fast.models.base import Model
from faithsum_fast.ops.linear import free_rows

LEAST_FREE_CHANCE = 0.15  # even a free row costs some attention


class Guessing(NamedTuple):
    least_chance: float  # of being right, that a guess needs for a row
    spare_rows: int


@dataclass(frozen=True)
class Limits:
    batch_size: int  # recipes in flight
    step_tokens: int
    logit_rows: int
    cache_tokens: int = 0
    overhead_rows: int = 0  # a step's fixed cost, as so many rows; at 0 nothing is guessed
    free_rows: int = 0  # a step of up to this many rows takes as long as reading the weights
    recorded_rows: int = 0  # decoding steps up to this size are recorded and replayed
    overlap: bool = False  # run the recipes' Python while the device works on a step
    frugal: bool = False  # memory has run out once, so nothing is reserved ahead

    @classmethod
    def of(
        cls,
        model: Model,
        batch_size: int | None = None,
        memory: int | Budget | None = None,
        speculate: bool = True,
        new_tokens: int = 128,
    ) -> "Limits":
        """`memory` is in bytes, the weights included. Defaults suit the model's device."""
        usual, footprint = cls.usual(model.device.type), Footprint.of(model)
        total, others = Budget.of(memory).resolve(model.device, model.weight_bytes)
        return replace(
            usual,
            batch_size=batch_size or usual.batch_size,
            cache_tokens=footprint.cache_tokens(total, others, usual.step_tokens, usual.logit_rows, new_tokens),
            overhead_rows=usual.overhead_rows if speculate else 0,
            free_rows=free_rows(model.device),
        )

    @staticmethod
    def usual(device_type: str) -> "Limits":
        return _ON_GPU if device_type == "cuda" else _ON_CPU

    def refusal(self, model: Model, tokens: int) -> FaithsumError:
        size = Footprint.of(model).slot_bytes
        return FaithsumError(
            f"the input needs up to {format_size(tokens * size)} of cache for {tokens:,} tokens, and the memory budget "
            f"leaves {format_size(self.cache_tokens * size)} for {self.cache_tokens:,}: raise `memory`, or use a "
            "smaller model or dtype"
        )

    def guessing(self, rows: int) -> Guessing:
        """For a step that has this many rows without guesses."""
        if self.overhead_rows and rows < self.free_rows:
            return Guessing(LEAST_FREE_CHANCE, self.free_rows - rows)
        # One more row pays if it is likelier to be useful than rows are on average, the step's fixed cost counted.
        return Guessing(rows / (rows + self.overhead_rows), self.step_tokens)


_ON_CPU = Limits(32, step_tokens=1056, logit_rows=96, overhead_rows=4, recorded_rows=96)
_ON_GPU = Limits(1024, step_tokens=8192, logit_rows=1024, overhead_rows=64, recorded_rows=512, overlap=True)
