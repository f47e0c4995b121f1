"""Attribution-guided summarisation and context-aware decoding on fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from faithsum_fast.errors import FaithsumError
from faithsum_fast.results.summary import Summary

if TYPE_CHECKING:
    from faithsum_fast.dropin.citer import ContextCiter
    from faithsum_fast.dropin.generation import generate
    from faithsum_fast.dropin.pipelines import pipeline
    from faithsum_fast.summarizer import Summarizer

__version__ = "0.1.0"
__all__ = ["ContextCiter", "FaithsumError", "Summarizer", "Summary", "generate", "pipeline"]

# These import torch and transformers, which takes seconds that `faithsum --help` should not wait for.
_LAZY = {
    "ContextCiter": "dropin.citer",
    "Summarizer": "summarizer",
    "generate": "dropin.generation",
    "pipeline": "dropin.pipelines",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
