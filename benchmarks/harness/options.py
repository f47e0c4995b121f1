"""The suite's command-line options."""

from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

from benchmarks.harness.articles import SAMPLES


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def counts(text: str) -> list[int]:
    return sorted({count(part) for part in text.split(",")})


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise ArgumentTypeError(f"there is no {text}")
    return Path(text)


OPTIONS: dict[str, dict[str, Any]] = {
    "model": {"default": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    "dtype": {"default": "bfloat16"},
    "tuned_dtype": {"help": "for tuned peers; float32 is faster on a CPU with no bf16 instructions"},
    "reference_dtype": {"help": "the same for the reference of attribution-cd"},
    "data": {"type": existing, "default": SAMPLES, "help": "JSON Lines with a `document` in each row"},
    "output": {"type": Path, "default": Path("bench-results"), "help": "the folder for the JSON, table and chart"},
    "articles": {"type": count, "default": 32},
    "new_tokens": {"type": count, "default": 64},
    "rounds": {"type": count, "default": 3},
    "reference_articles": {"type": count, "help": "how many of the articles the reference takes, in all"},
    "tuned_articles": {"type": count, "help": "the same for the tuned reference"},
    "check_articles": {"type": count, "default": 2, "help": "for the check in float32"},
    "ablation_articles": {"type": count, "default": 4},
    "scale_articles": {"type": count, "default": 8, "help": "the base, which is compared with ten times as many"},
    "scale_batch_size": {"type": count, "default": 4, "help": "at most --scale-articles, so that both fill it"},
    "kernel_documents": {"type": count, "default": 32},
    "kernel_keys": {"type": count, "default": 900, "help": "cached tokens a document, at least 64"},
    "kernel_seconds": {"type": float, "default": 0.2, "help": "about how long each kernel is repeated"},
    "rate_size": {"type": count, "help": "the side of the matrix that measures the machine: 2048, or 8192 on a GPU"},
    "llama_cpp": {"type": existing, "help": "the folder of llama.cpp's programs, or one of them"},
    "gguf": {"type": existing, "help": "the same model in the same dtype, converted for llama.cpp"},
    "llama_batch_sizes": {"type": counts, "default": [1, 8, 16, 32], "help": "those to try, such as 8,16"},
    "llama_flash": {"choices": ("on", "off"), "help": "llama.cpp's flash attention; by default both are tried"},
    "llama_drafts": {"type": counts, "default": [3, 8], "help": "the longest guesses to try in look-up decoding"},
    "llama_arguments": {"default": "", "help": "more for llama.cpp, such as --llama-arguments='-ub 1024'"},
    "bart": {"default": "facebook/bart-large-cnn"},
    "ctranslate2_batch_size": {"type": count, "default": 2},
    "ctranslate2_workers": {"type": count, "default": 2, "help": "batches at once; they share the threads"},
    "library_batch_size": {"type": count, "default": 1, "help": "for context-cite; raise it on a GPU"},
}
