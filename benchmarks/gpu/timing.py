"""The measuring stages of gpu_check.py, on random weights."""

import argparse

import torch

from benchmarks.gpu import bart, kernels, llama

STAGES = {
    "kernels": kernels.time_kernels,
    "answers": llama.check_answers,
    "one-document": llama.time_one_document,
    "bart": bart.time_bart,
    "many-documents": llama.time_many_documents,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available() and not args.tiny:
        raise SystemExit("torch sees no GPU")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU rehearsal: these are not GPU figures")
    # cuDNN's attention builds a plan for each new length, which would slow the peers at every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for stage in args.stages:
        STAGES[stage](device, args.tiny)


if __name__ == "__main__":
    main()
