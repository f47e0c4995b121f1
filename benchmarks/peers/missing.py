"""Which peers this machine lacks, and why."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.peers.catalogue import PEER_SIDES, Candidate
from benchmarks.peers.llama_cpp import BATCHED, LOOKUP, LlamaCpp, program
from benchmarks.peers.openvino import OpenVino

BINDING = "llama-cpp-python"
MODULES = {
    "context-cite": "context_cite",
    "CTranslate2": "ctranslate2",
    "vLLM": "vllm",
    "flash-attn": "flash_attn",
    OpenVino.NAME: "openvino_genai",
    BINDING: "llama_cpp",
}


def missing_peers(candidates: Sequence[Candidate], llama_cpp: Path | None) -> dict[str, str]:
    """A side is missing if any of its candidates is, since the fastest could then not be told."""
    missing = {peer: "not installed" for peer, module in MODULES.items() if find_spec(module) is None}
    if not torch.cuda.is_available():
        missing.setdefault("flash-attn", "it needs a GPU")
    if llama_cpp is None:
        missing[LlamaCpp.NAME] = "it needs --llama-cpp"
    elif lacked := [name for name in (BATCHED, LOOKUP) if not program(llama_cpp, name).is_file()]:
        missing[LlamaCpp.NAME] = f"--llama-cpp has no {lacked[0]}"
    for side in PEER_SIDES.values():
        if not (names := [each.engine.NAME for each in candidates if each.side == side]):
            missing[side] = "it needs --peer"
        elif name := next((name for name in names if name in missing), None):
            missing[side] = f"{name}: {missing[name]}"
    return missing
