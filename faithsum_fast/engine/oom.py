"""What to do when the device runs out of memory although the budget allowed the work."""

import logging
from dataclasses import replace

import torch

from faithsum_fast.engine.limits import Limits

LEAST_STEP_TOKENS, LEAST_LOGIT_ROWS = 64, 8

_log = logging.getLogger("faithsum_fast")


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator and some CUDA libraries raise a bare RuntimeError."""
    signs = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def shrunk(limits: Limits, documents: int) -> Limits | None:
    """About half of what failed with so many documents at work, or None if nothing is left to give up."""
    if documents <= 1 and limits.step_tokens <= LEAST_STEP_TOKENS and limits.frugal:
        return None
    smaller = replace(
        limits,
        batch_size=max(1, min(documents, limits.batch_size) // 2),
        step_tokens=min(limits.step_tokens, max(LEAST_STEP_TOKENS, limits.step_tokens // 2)),
        logit_rows=min(limits.logit_rows, max(LEAST_LOGIT_ROWS, limits.logit_rows // 2)),
        frugal=True,
    )
    message = "The device ran out of memory. Going on with a batch of %d and steps of %d tokens."
    _log.warning(message, smaller.batch_size, smaller.step_tokens)
    return smaller
