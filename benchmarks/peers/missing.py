"""Which peers this machine lacks, and why."""

from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.peers.llama_cpp import BATCHED, LOOKUP, program

MODULES = {"context-cite": "context_cite", "CTranslate2": "ctranslate2", "vLLM": "vllm", "flash-attn": "flash_attn"}


def missing_peers(llama_cpp: Path | None, gguf: Path | None) -> dict[str, str]:
    missing = {peer: "not installed" for peer, module in MODULES.items() if find_spec(module) is None}
    if not torch.cuda.is_available():
        missing.setdefault("flash-attn", "it needs a GPU")
    for peer, name in (("llama.cpp", BATCHED), ("llama.cpp look-up", LOOKUP)):
        if llama_cpp is None or gguf is None:
            missing[peer] = "it needs --llama-cpp and --gguf"
        elif not program(llama_cpp, name).is_file():
            missing[peer] = f"--llama-cpp has no {name}"
    return missing
