"""The measuring stages of gpu_check.py, on random weights."""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import torch

from benchmarks.gpu import answers, bart, kernels, llama, user_models
from benchmarks.gpu.report import json_stage

STAGES: dict[str, Callable[[torch.device, bool], None]] = {
    "check": answers.check_kernels,
    "answers": answers.check_answers,
    "choosing": answers.check_choosing,
    "many-documents": llama.time_many_documents,
    "many-documents-int8": partial(llama.time_many_documents, quantize="int8"),
    "one-document": llama.time_one_document,
    "quantised": llama.measure_quantised,
    "generate": user_models.measure_generate,
    "bart": bart.time_bart,
    "adapter": user_models.measure_adapter,
    "peers": llama.time_peers,
    "kernels": kernels.time_kernels,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--json", action="store_true", help="also print each figure as a line of JSON")
    args = parser.parse_args()
    if not torch.cuda.is_available() and not args.tiny:
        raise SystemExit("torch sees no GPU")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU rehearsal: these are not GPU figures")
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers")))
    # cuDNN's attention builds a plan for each new length, which would slow the peers at every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for stage in args.stages:
        json_stage.set(stage if args.json else None)
        STAGES[stage](device, args.tiny)


if __name__ == "__main__":
    main()
