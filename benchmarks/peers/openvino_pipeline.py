"""Greedy decoding in OpenVINO GenAI. As a script it is that peer's whole command, so it imports nothing of ours.

python openvino_pipeline.py MODEL PROMPT_FILE NEW_TOKENS THREADS SETTINGS_AS_JSON
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MATCHED_TOKENS = 3  # by look-up decoding, at most


def properties_of(settings: Mapping[str, str], threads: int) -> dict[str, Any]:
    """For the CPU plug-in. Pinning would leave this process's own thread on one core."""
    return {
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_PRECISION_HINT": settings["precision"],
        "KV_CACHE_PRECISION": settings["cache"],
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": settings["group"],
    }


def pipeline_of(model: Path, settings: Mapping[str, str], threads: int) -> Any:
    import openvino_genai

    properties = properties_of(settings, threads)
    if settings["attention"] == "SDPA":
        return openvino_genai.LLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", **properties)
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = int(settings["step"])
    scheduler.enable_prefix_caching = False  # it would carry whole prompts from one round to the next
    guessing = {"prompt_lookup": True} if int(settings["guesses"]) else {}
    return openvino_genai.LLMPipeline(model, "CPU", scheduler_config=scheduler, **guessing, **properties)


def greedy(new_tokens: int, settings: Mapping[str, str]) -> Any:
    import openvino_genai

    config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, apply_chat_template=False)
    config.min_new_tokens = new_tokens  # as on our side, it never picks the end token
    if settings["attention"] != "SDPA" and (guesses := int(settings["guesses"])):
        config.num_assistant_tokens, config.max_ngram_size = guesses, MATCHED_TOKENS
    return config


def main(model: str, prompt: str, new_tokens: str, threads: str, settings: str) -> None:
    pipeline = pipeline_of(Path(model), parsed := json.loads(settings), int(threads))
    print(pipeline.generate(Path(prompt).read_bytes().decode(), greedy(int(new_tokens), parsed)))


if __name__ == "__main__":
    main(*sys.argv[1:])
