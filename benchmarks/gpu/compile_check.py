"""Compiles every Triton kernel for several GPUs and head sizes, with no GPU: python -m benchmarks.gpu.compile_check

It fails on a kernel that does not compile, needs more shared memory than the card has, or spills registers. Run it
without TRITON_INTERPRET. The operators are really called and their launches caught, so what is compiled is what they
would launch.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from inspect import getsource
from itertools import product
from pkgutil import iter_modules
from typing import Any, NamedTuple
from unittest.mock import patch

import faithsum_kernels
import torch
import triton
from faithsum_kernels import launch
from triton.backends.compiler import GPUTarget

from faithsum_fast.ops import cases
from faithsum_fast.ops.backend import TRITON, use_backend
from faithsum_fast.ops.products import QUANTIZATIONS
from faithsum_fast.profiling.stand_ins import LLAMA_8B


class Card(NamedTuple):
    target: Any
    shared_bytes: int  # the most that one block may have
    tuned: bool = True  # blocks are sized for it, so a spill is a failure
    quantises: bool = True  # else `quantize_obstacle` refuses it

    def refuses(self, case: str, dtype: str, head_size: int) -> bool:
        """Whether docs/gpu.md says that this ends with a message."""
        too_large = self.shared_bytes <= 64 * 1024 and (dtype, head_size) == ("float32", 256) and "attention" in case
        return too_large or (case.startswith(QUANTIZATIONS) and not self.quantises)


CARDS = {
    "sm_75": Card(GPUTarget("cuda", 75, 32), 64 * 1024, tuned=False, quantises=False),
    "sm_80": Card(GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_86": Card(GPUTarget("cuda", 86, 32), 99 * 1024),
    "sm_89": Card(GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm_90": Card(GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": Card(GPUTarget("hip", "gfx942", 64), 64 * 1024, tuned=False),
}
# By head size: the heads of Llama-3.2-1B, Llama-3.1-8B and Gemma-2-9B. Only attention and rotary depend on them.
SHAPES = {
    64: LLAMA_8B | {"head_dim": 64},
    128: LLAMA_8B,
    256: LLAMA_8B | {"head_dim": 256, "num_attention_heads": 16},
}
MOST_SPILLED = {64: 0, 128: 0, 256: 64}  # bytes, by head size; the largest heads just outgrow the registers
DTYPES = "bfloat16", "float16", "float32"
POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.uint8: "*u8",
    torch.int8: "*i8",
}
MODULES = [import_module(f"faithsum_kernels.{module.name}") for module in iter_modules(faithsum_kernels.__path__)]


def _cases(shape: cases.Shape, dtype: torch.dtype, device: torch.device) -> Iterator[cases.Case]:
    yield from cases.attention_cases(shape, dtype, device, documents=1, keys=128)
    yield from cases.vocabulary_cases(shape, device, documents=1)
    yield from cases.layer_cases(shape, dtype, device, rows=2)
    yield from cases.product_cases(shape["hidden_size"], 256, dtype, device)  # few outputs are quick to quantise


def launches(dtype: str, head_size: int) -> Iterator[tuple[str, Any, dict[str, int]]]:
    """Each launch: its case's name, its source as Triton would specialise it, and its options."""
    caught: list[Any] = []
    with (
        patch.object(launch, "run", lambda kernel, _, *args, **constants: caught.append((kernel, args, constants))),
        # The operators ask for this on the CPU. The kernels are imported already, and so stay compilable.
        patch.dict(os.environ, TRITON_INTERPRET="1"),
        use_backend(TRITON),
    ):
        names: list[str] = []
        for case in _cases(SHAPES[head_size], getattr(torch, dtype), torch.device("cpu")):
            case.kernel()
            names += [case.name] * (len(caught) - len(names))
    for name, each in zip(names, caught, strict=True):
        yield name, *_specialise(*each)


def _specialise(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> tuple[Any, dict[Any, int]]:
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in constants}
    signature, attrs = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for index, (parameter, value) in enumerate(zip(kernel.params, args, strict=False)):
        if value is None:
            constants[parameter.name] = None
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[parameter.name] = (
            POINTERS[value.dtype] if is_tensor else "fp32" if isinstance(value, float) else "i32"
        )
        aligned = is_tensor or (isinstance(value, int) and value % 16 == 0)
        if aligned and not (parameter.do_not_specialize or parameter.do_not_specialize_on_alignment):
            attrs[(index,)] = [["tt.divisibility", 16]]
    return triton.compiler.ASTSource(kernel, signature=signature, constexprs=constants, attrs=attrs), options


def _usage(cubin: bytes) -> tuple[int, int]:
    """Registers, and bytes of stack, which is where spills go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", usage)
    return int(registers), int(stack)


def verdict(source: Any, options: dict[str, int], card: Card, most_spilled: int) -> tuple[bool, str]:
    """Whether the kernel suits the card, and what it uses."""
    on_rocm = card.target.backend == "hip"
    try:
        built = triton.compile(source, target=card.target, options=launch.options_for(options, on_rocm))
    except (triton.TritonError, RuntimeError) as error:
        return False, f"it does not compile: {str(error).strip().splitlines()[-1]}"
    fits, shared = built.metadata.shared <= card.shared_bytes, f"{built.metadata.shared} of {card.shared_bytes} shared"
    if on_rocm:
        return fits, shared
    registers, stack = _usage(built.asm["cubin"])
    return fits and (stack <= most_spilled or not card.tuned), f"{registers} registers, {stack} bytes spilled, {shared}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=CARDS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--head-sizes", nargs="+", type=int, choices=SHAPES, default=SHAPES)
    args, failures, seen = parser.parse_args(), 0, set()
    missing = {name for module in MODULES for name in re.findall(r"launch\.run\(\s*(\w+)", getsource(module))}
    for dtype, head_size in product(args.dtypes, sorted(args.head_sizes)):
        for case, source, options in launches(dtype, head_size):
            missing.discard(source.name)
            if (key := (source.hash(), *options.items())) in seen:
                continue
            seen.add(key)
            for name in args.cards:
                if CARDS[name].refuses(case, dtype, head_size):
                    continue
                good, usage = verdict(source, options, CARDS[name], MOST_SPILLED[head_size])
                failures += not good
                label = f"{source.name} for {case} in {dtype}, head size {head_size}"
                print(f"{'ok' if good else 'FAIL'} {name} {label}: {usage}", flush=True)
    for name in sorted(missing):
        print(f"FAIL {name} has no case in faithsum_fast/ops/cases.py")
    return int(bool(failures or missing))


if __name__ == "__main__":
    sys.exit(main())
