"""Compiles every Triton kernel for sm_80 and sm_90 at Llama-3.1-8B's shapes, with no GPU, and fails on a spill.

Run as `python -m benchmarks.gpu.compile_check [DTYPE...]`, without TRITON_INTERPRET. The operators are really called
and their launches caught, so what is compiled is what they would launch.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import import_module
from pkgutil import iter_modules
from typing import Any
from unittest.mock import patch

import faithsum_kernels
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.harness.kernel_cases import kernel_cases
from faithsum_fast.ops.backend import TRITON
from faithsum_fast.profiling.stand_ins import LLAMA_8B

SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 run sm_80's code with less than an A100 has
POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.uint8: "*u8",
    torch.int8: "*i8",
}


def launches(dtypes: Sequence[str]) -> Iterator[tuple[str, Any, dict[str, int]]]:
    """Each distinct launch: a label, its source as Triton would specialise it, and its options."""
    caught: list[Any] = []
    seen = set()
    with (
        patch(
            "faithsum_kernels.launch.run",
            lambda kernel, _, *args, **constants: caught.append((kernel, args, constants)),
        ),
        patch("faithsum_fast.ops.attention.backend_for", return_value=TRITON),
        patch("faithsum_fast.ops.int8.backend_for", return_value=TRITON),
        patch("faithsum_fast.ops.layer_steps.backend_for", return_value=TRITON),
        patch("faithsum_fast.ops.vocabulary.backend_for", return_value=TRITON),
    ):
        for dtype in (getattr(torch, name) for name in dtypes):
            for case in kernel_cases(LLAMA_8B, dtype, torch.device("cpu"), documents=1, keys=128):
                case.kernel()
                while caught:
                    source, options = _specialise(*caught.pop(0))
                    if source.hash() not in seen:
                        seen.add(source.hash())
                        yield f"{source.name} for {case.name} in {str(dtype).removeprefix('torch.')}", source, options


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


def _launched_kernels() -> set[str]:
    """The names that the package passes to `launch.run`."""
    names = set()
    for module in iter_modules(faithsum_kernels.__path__):
        with open(str(import_module(f"faithsum_kernels.{module.name}").__file__), encoding="utf-8") as file:
            names |= set(re.findall(r"launch\.run\(\s*(\w+)", file.read()))
    return names


def main() -> int:
    problems, missing = 0, _launched_kernels()
    for label, source, options in launches(sys.argv[1:] or ("bfloat16", "float16", "float32")):
        missing.discard(source.name)
        for architecture, shared_bytes in SHARED_BYTES.items():
            built = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
            registers, stack = _usage(built.asm["cubin"])
            bad = stack > 0 or built.metadata.shared > shared_bytes
            problems += bad
            usage = f"{registers} registers, {stack} bytes spilled, {built.metadata.shared} shared"
            print(f"{'FAIL' if bad else 'ok'} sm_{architecture} {label}: {usage}", flush=True)
    for name in sorted(missing):
        print(f"FAIL {name} has no case in benchmarks/harness/kernel_cases.py")
    return int(bool(problems or missing))


if __name__ == "__main__":
    sys.exit(main())
