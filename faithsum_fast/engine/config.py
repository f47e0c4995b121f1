"""How much work the engine takes on at once, and how much of that one call may have."""

import os
from dataclasses import dataclass, field, replace
from threading import get_ident
from typing import NamedTuple

from faithsum_fast.errors import FaithsumError
from faithsum_fast.kvcache.budget import Footprint, format_size
from faithsum_fast.models.base import Model
from faithsum_fast.ops.linear import free_rows

LEAST_FREE_CHANCE = 0.15  # even a row that adds nothing to the matrix products costs some attention
KEPT_TOKENS, KEPT_BYTES = 16384, 2**30  # prefixes stay between calls up to the smaller of these


class Speculation(NamedTuple):
    """Which guesses get a row in a step."""

    least_chance: float  # of being right
    spare_rows: int


@dataclass(frozen=True)
class EngineConfig:
    batch_size: int  # recipes at work, unless a call asks for more
    step_tokens: int
    logit_rows: int  # whose logits are in memory at once
    overhead_rows: int = 0  # a step's fixed cost, as so many rows; at 0 nothing is guessed
    free_rows: int = 0  # a step of up to this many rows takes as long as reading the weights
    recorded_rows: int = 0  # decoding steps up to this size are recorded and replayed
    kept_slots: int = 0  # that may hold prefixes which no request is using
    overlap: bool = False  # run the recipes' Python and plan the next step while the device works on one
    after_oom: bool = False  # memory ran out, so `batch_size` binds every call and the pool takes no spare room

    @classmethod
    def of(cls, model: Model, draft: Model | None = None) -> "EngineConfig":
        slot_bytes = sum(Footprint.of(each).slot_bytes for each in (model, draft) if each)
        kept_slots = min(KEPT_TOKENS, KEPT_BYTES // slot_bytes)
        return replace(cls.usual(model.device.type), free_rows=free_rows(model.device), kept_slots=kept_slots)

    @classmethod
    def usual(cls, device_type: str) -> "EngineConfig":
        if device_type == "cuda":
            if (graphs := os.environ.get("FAITHSUM_GRAPHS") or "1") not in ("0", "1"):
                raise FaithsumError(f"FAITHSUM_GRAPHS must be 0 or 1, not {graphs!r}")
            recorded = 512 * int(graphs)
            return cls(1024, step_tokens=8192, logit_rows=1024, overhead_rows=64, recorded_rows=recorded, overlap=True)
        return cls(32, step_tokens=1056, logit_rows=96, overhead_rows=4, recorded_rows=96)

    def for_draft(self) -> "EngineConfig":
        """A draft model's pass has at most the free rows, and as many again to catch up."""
        rows = 2 * self.free_rows
        return replace(self, logit_rows=min(self.logit_rows, rows), recorded_rows=min(self.recorded_rows, rows))

    def speculation(self, rows: int) -> Speculation:
        """For a step that has this many rows without guesses."""
        if self.overhead_rows and rows < self.free_rows:
            return Speculation(LEAST_FREE_CHANCE, self.free_rows - rows)
        # One more row pays if it is likelier to be useful than rows are on average, the step's fixed cost counted.
        return Speculation(rows / max(1, rows + self.overhead_rows), self.step_tokens)


@dataclass(eq=False)
class Quota:
    """One call's share of an engine. Its recipes may use only the first `cache_tokens` slots of the pool."""

    batch_size: int
    cache_tokens: int
    speculate: bool = True
    slot_bytes: int = 0
    salt: str | None = None  # it shares cached prefixes only with calls that have the same
    background: bool = False  # its work waits for that of other calls, and does not slow their steps much
    closed: bool = False
    thread: int = field(default_factory=get_ident)  # that made the call

    @staticmethod
    def closing() -> FaithsumError:
        return FaithsumError("the Summarizer was closed")

    def refusal(self, tokens: int) -> FaithsumError:
        needed, left = (format_size(count * self.slot_bytes) for count in (tokens, self.cache_tokens))
        return FaithsumError(
            f"the input needs up to {needed} of cache for {tokens:,} tokens, and the memory budget leaves {left} for "
            f"{self.cache_tokens:,}: raise `memory`, or use a smaller model or dtype"
        )
