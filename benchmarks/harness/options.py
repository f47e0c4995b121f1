"""The suite's command-line options."""

from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

from benchmarks.harness.articles import SAMPLES
from benchmarks.peers.catalogue import Candidate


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
    "positions": {"type": count, "default": 500, "help": "summary tokens over which a divergence is taken, at least"},
    "ablation_articles": {"type": count, "default": 4},
    "scale_articles": {"type": count, "default": 8, "help": "the base, which is compared with ten times as many"},
    "scale_batch_size": {"type": count, "default": 4, "help": "at most --scale-articles, so that both fill it"},
    "kernel_documents": {"type": count, "default": 32},
    "kernel_keys": {"type": count, "default": 900, "help": "cached tokens a document, at least 64"},
    "kernel_seconds": {"type": float, "default": 0.2, "help": "about how long each kernel is repeated"},
    "rate_size": {"type": count, "help": "the side of the matrix that measures the machine: 2048, or 8192 on a GPU"},
    "peer": {"type": Candidate.parse, "action": "append", "default": [], "help": "BITS:ENGINE:PATH[:SETTING=VALUE...]"},
    "probe": {"type": Path, "help": "a file that keeps the probe's trials, so that a later run need not repeat them"},
    "probe_articles": {"type": count, "default": 8, "help": "in a trial of a batch"},
    "llama_cpp": {"type": existing, "help": "the folder of llama.cpp's programs, or one of them"},
    "llama_arguments": {"default": "", "help": "more for llama.cpp, such as --llama-arguments='-ub 1024'"},
    "bart": {"default": "facebook/bart-large-cnn", "help": "the encoder-decoder model for beam search"},
    "ctranslate2_model": {
        "type": existing,
        "help": "that model, converted for CTranslate2; by default the run does it",
    },
    "ctranslate2_batch_size": {"type": counts, "default": [2, 8], "help": "those to try"},
    "ctranslate2_workers": {"type": counts, "default": [1, 2], "help": "batches at once; they share the threads"},
    "library_batch_size": {"type": count, "default": 1, "help": "for context-cite; raise it on a GPU"},
}
