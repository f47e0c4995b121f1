"""What a run needs in memory, part by part, and how much of it there is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
import torch

from faithsum_fast.errors import FaithsumError
from faithsum_fast.kvcache.slots import MOST_SLOTS
from faithsum_fast.models.base import Model, ModelConfig
from faithsum_fast.ops import flash

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
RUNTIME = "Python and torch"
SENTENCE_TOKENS = 16  # a short sentence, for counting sums before the text is known
TEXT_BYTES = 1100  # for a token of a document: its ids, offsets and tokenizer's records in every prompt
FIRST_USE_BYTES = 48 * 2**20  # library code and thread stacks that the first step touches
SPARE_GRAPH_BYTES = 2**28  # for the graphs themselves, and blocks that a larger graph cannot reuse

Sizes = dict[str, int]  # bytes, by what holds them


def parse_size(size: int | str) -> int:
    """Bytes, from a number of them or a text such as `20GiB` or `1.5 GB`."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", str(size).lower())
    if not match or match[2] not in _UNITS:
        raise FaithsumError(f"memory must be a size such as 20GiB, not {size!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def host_memory() -> int:
    """The machine's, or less if this process's container or a group above it has a limit."""
    limits = [psutil.virtual_memory().total]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        root, file = (CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (CGROUPS, "memory.max")
        paths = [root / each / file for each in (group, *group.parents) if controllers in ("", "memory")]
        limits += [int(text) for path in paths if path.exists() and (text := path.read_text().strip()).isdigit()]
    return min(limits)


@dataclass(frozen=True)
class Budget:
    given: int | None = None  # else most of what the device has
    whole_process: bool = False  # on the CPU, count all that the process already holds
    others: Mapping[str, int] = field(default_factory=dict)  # such as a checker

    @classmethod
    def of(cls, memory: "int | str | Budget | None") -> "Budget":
        return memory if isinstance(memory, Budget) else cls(None if memory is None else parse_size(memory))

    def counting(self, others: Sizes) -> "Budget":
        return replace(self, others={**self.others, **others})

    def resolve(self, device: torch.device, loaded: int) -> tuple[int, Sizes]:
        """Its size, and what is taken apart from the model. `loaded` bytes of weights are in memory by now."""
        held, others = loaded + self.others.get("checker's weights", 0), dict(self.others)
        if device.type == "cuda":
            unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            usual = held + int(0.9 * (torch.cuda.mem_get_info(device)[0] + unused))
        else:
            usual = int(0.8 * host_memory())
            if self.whole_process or self.given is None:
                others[RUNTIME] = max(0, resident_bytes() - held) + FIRST_USE_BYTES
        return usual if self.given is None else self.given, others


def refuse_past(total: int, needs: Sizes, what: str, remedy: str) -> None:
    if sum(needs.values()) > total:
        parts = ", ".join(f"{name} {format_size(size)}" for name, size in needs.items() if size)
        raise FaithsumError(
            f"the memory budget of {format_size(total)} leaves no room for {what}: it takes "
            f"{format_size(sum(needs.values()))} ({parts}). Raise `memory`, or {remedy}"
        )


@dataclass(frozen=True)
class Footprint:
    """Counts a model's buffers from its config alone. Every one grows at most in step with the tokens."""

    config: ModelConfig
    itemsize: int
    weights: int
    on_gpu: bool
    by_flash: bool

    @classmethod
    def of(cls, model: Model) -> "Footprint":
        by_flash = flash.serves(model.device, model.dtype, model.config.head_dim)
        return cls(model.config, model.dtype.itemsize, model.weight_bytes, model.device.type == "cuda", by_flash)

    @property
    def slot_bytes(self) -> int:
        return 2 * self.config.layers * self.config.kv_heads * self.config.head_dim * self.itemsize

    def parts(self, tokens: int, step_tokens: int, logit_rows: int, new_tokens: int) -> Sizes:
        """With so many tokens in the cache, in a step, read for logits, and written in a pass."""
        config, layer_bytes = self.config, self.slot_bytes // self.config.layers
        width = config.heads * config.head_dim
        row = self.itemsize * (3 * config.intermediate + 3 * config.hidden + 3 * width) + 2 * layer_bytes
        # Our kernel keeps fp32 partial results; FlashAttention takes a copy of one layer's keys and values.
        attention = 4 * width * step_tokens + self.by_flash * min(flash.MOST_KEYS, tokens) * layer_bytes
        # A decoding row has a partial result for each run of 32 sentences, and a sum for each sentence and step.
        sums = 4 * (width // 32 + 2 * new_tokens + logit_rows) * tokens // SENTENCE_TOKENS
        return {
            "weights": self.weights,
            "cache": tokens * self.slot_bytes,
            "prefill chunk": step_tokens * (row + 4 * config.hidden),
            "attention": attention,
            "attribution": sums + (0 if self.on_gpu else TEXT_BYTES * tokens),
            "logits": 8 * logit_rows * config.vocabulary,
        }

    def graph_bytes(self, rows: int) -> int:
        """What CUDA graphs of up to so many rows may hold. They cannot use the memory of other steps."""
        return sum(self.parts(0, rows, rows, 0).values()) - self.weights + SPARE_GRAPH_BYTES if rows else 0

    def cache_tokens(
        self, total: int, others: Sizes, step_tokens: int, logit_rows: int, new_tokens: int, draft_slot_bytes: int = 0
    ) -> int:
        """The most that fit in the total."""

        def needs(tokens: int) -> Sizes:
            growing = {"growing the cache": tokens * self.slot_bytes // self.config.layers}  # one layer is held twice
            drafting = {"draft model's cache": tokens * draft_slot_bytes}
            return others | self.parts(tokens, step_tokens, logit_rows, new_tokens) | growing | drafting

        refuse_past(total, needs(1), "the cache", "use a smaller model or dtype")
        low, high = 1, MOST_SLOTS
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if sum(needs(middle).values()) <= total else (low, middle - 1)
        return low
