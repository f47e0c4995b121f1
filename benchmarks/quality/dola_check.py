"""Checks DoLa against transformers 4.51's own, which needs a second installation:

pip install --no-deps --target /tmp/old "transformers==4.51.3" "tokenizers<0.22" "huggingface_hub<1" requests
python -m benchmarks.quality.dola_check /tmp/old
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import product

import torch
from huggingface_hub import snapshot_download

from benchmarks.harness.articles import SAMPLES, read_articles
from faithsum_fast import Summarizer, generate
from faithsum_fast.models.loading import load
from faithsum_fast.reference.methods import Reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLD_PROGRAM = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.51"), transformers.__version__
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], torch_dtype=torch.float32)
calls = json.load(sys.stdin)
print(json.dumps([model.generate(torch.tensor([ids]), **options)[0, len(ids):].tolist() for ids, options in calls]))
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", help="the folder that holds transformers 4.51")
    old = parser.parse_args().old
    model, tokenizer = load(MODEL, "float32", "cpu")
    reference, summarizer = Reference(model, tokenizer), Summarizer(model, tokenizer)
    cases = list(product(read_articles(SAMPLES)[2:4], ["low", "high", [4, 17, 29]]))
    calls = [
        (
            reference.encode(reference.base(text))[0].tolist(),
            {"dola_layers": layers, "repetition_penalty": 1.2, "max_new_tokens": 32},
        )
        for text, layers in cases
    ]
    command = [sys.executable, "-c", OLD_PROGRAM, snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])]
    output = subprocess.check_output(command, input=json.dumps(calls), text=True, env=os.environ | {"PYTHONPATH": old})
    equal = 0
    for (text, _), (ids, options), expected in zip(cases, calls, json.loads(output), strict=True):
        dropped_in = generate(model, torch.tensor([ids]), **options)[0, len(ids) :].tolist()
        equal += dropped_in == summarizer.summarize(text, "dola", style="brief", **options).token_ids == expected
    print(f"{equal} of {len(cases)} generations equal transformers 4.51's")
    return int(equal < len(cases))


if __name__ == "__main__":
    sys.exit(main())
