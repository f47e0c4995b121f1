"""What to do when the device runs out of memory although the budget allowed the work."""

import logging
from dataclasses import replace

import torch

from faithsum_fast.engine.config import EngineConfig

LEAST_STEP_TOKENS, LEAST_LOGIT_ROWS = 64, 8

_log = logging.getLogger("faithsum_fast")


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator and some CUDA libraries raise a bare RuntimeError."""
    signs = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    named = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return named or isinstance(error, MemoryError | torch.OutOfMemoryError)


class Backoff:
    """Owns the engine's config, which halves when memory runs out and doubles again after some recipes have ended.

    Each shortage doubles how many must end, so a size that keeps failing is tried ever more rarely.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._configs, self._patience, self._due = [config], 1, 0

    @property
    def config(self) -> EngineConfig:
        return self._configs[-1]

    def shrink(self, documents: int, ended: int) -> bool:
        """After a failure with so many documents at work. False if nothing is left to give up."""
        config = self.config
        if documents <= 1 and config.step_tokens <= LEAST_STEP_TOKENS and config.after_oom:
            self.reset()  # a document that fails alone is no reason to slow the rest
            return False
        smaller = replace(
            config,
            batch_size=max(1, documents // 2),
            step_tokens=min(config.step_tokens, max(LEAST_STEP_TOKENS, config.step_tokens // 2)),
            logit_rows=min(config.logit_rows, max(LEAST_LOGIT_ROWS, config.logit_rows // 2)),
            kept_slots=0,
            after_oom=True,
        )
        self._configs.append(smaller)
        self._patience *= 2
        self._due = ended + self._patience * smaller.batch_size
        message = "The device ran out of memory. Going on with a batch of %d and steps of %d tokens."
        _log.warning(message, smaller.batch_size, smaller.step_tokens)
        return True

    def grow(self, ended: int) -> None:
        if len(self._configs) > 1 and ended >= self._due:
            self._configs.pop()
            self._due = ended + self._patience * self.config.batch_size

    def reset(self) -> None:
        self._configs, self._patience = self._configs[:1], 1
