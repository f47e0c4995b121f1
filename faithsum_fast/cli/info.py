"""faithsum info"""

from importlib.metadata import PackageNotFoundError, version

import click

from faithsum_fast import __version__
from faithsum_fast.cli.common import refusals
from faithsum_fast.results.terminal import printable


@click.command()
@click.option("--check", is_flag=True, help="Also run every kernel and a replayed step against plain PyTorch.")
@click.option("--device", help="For --check: cpu, cuda or cuda:N.  [default: a GPU if there is one]")
@click.option("--dtype", help="For --check: bfloat16, float16 or float32.  [default: that of a run]")
def info(check: bool, device: str | None, dtype: str | None) -> None:
    """Show what was built, which kernels will run, and which models are cached.

    With --check, the exit status is 1 if any kernel is wrong or does not run.
    """
    if not check and (device or dtype):
        raise click.UsageError("--device and --dtype go with --check")
    with refusals():
        for name, text in _machine_lines().items():
            click.echo(f"{name:<15}{text}")
        for number, text in enumerate(_cache_lines()):
            click.echo(printable(f"{'' if number else 'Model cache':<15}{text}"))
        if check and not _check(device, dtype):
            raise SystemExit(1)


def _machine_lines() -> dict[str, str]:
    import torch

    from faithsum_fast.ops import flash
    from faithsum_fast.ops.backend import CPU_KERNELS, backend_for, native
    from faithsum_fast.ops.copy import cuda_obstacle
    from faithsum_fast.ops.int8 import int8_route
    from faithsum_fast.ops.linear import product_route

    cpu, lines = torch.device("cpu"), {"faithsum_fast": __version__}
    lines |= {name: _version(name) for name in ("torch", "transformers", "triton", "flash-attn")}
    lines["C++ extension"] = f"built; this processor can run {', '.join(CPU_KERNELS)}"
    lines["CUDA build"] = native.cuda_build or "no (nvcc was not used)"
    threads = f"{torch.get_num_threads()} threads" if native.has_openmp else "1 thread (built without OpenMP)"
    lines["CPU kernels"] = f"{backend_for(cpu)}, {threads}"
    lines["CPU products"] = product_route(cpu, torch.bfloat16)
    lines["CPU int8"] = int8_route(cpu).removeprefix("int8_")
    for index in range(torch.cuda.device_count()):
        gpu = torch.device("cuda", index)
        prefill = f"FlashAttention from {flash.provider()}" if flash.serves(gpu, torch.float16, 128) else "triton"
        notes = [torch.cuda.get_device_name(gpu), f"kernels: {backend_for(gpu)}", f"16-bit prefill: {prefill}"]
        if obstacle := cuda_obstacle(gpu):
            notes.append(f"PROM is slow, since {obstacle}")
        if not torch.version.hip and torch.cuda.get_device_capability(gpu) < (8, 0):
            notes.append("our kernels use no tensor cores before sm_80, so they are slow, and cannot quantise")
        lines[str(gpu)] = "; ".join(notes)
    if not torch.cuda.device_count():
        lines["GPU"] = "none that torch can use"
    return lines


def _check(device_name: str | None, dtype_name: str | None) -> bool:
    from faithsum_fast.models.loading import choose_device, choose_dtype
    from faithsum_fast.profiling.self_check import print_table, self_check

    device = choose_device(device_name)
    dtype = choose_dtype(dtype_name, device)
    outcomes = self_check(device, dtype)
    click.echo(f"\nOn {device} in {str(dtype).removeprefix('torch.')}, against plain PyTorch:")
    return print_table(outcomes, click.echo)


def _cache_lines() -> list[str]:
    from faithsum_fast.kvcache.budget import format_size
    from faithsum_fast.models.disk_cache import VARIABLE, cache_root, cached_models

    if (root := cache_root()) is None:
        return [f"off (by {VARIABLE})"]
    lines, total = [], 0
    for model in cached_models(root):
        sizes, name = model.packed(), model.source + (f" at {model.revision}" if model.revision else "")
        total += sum(sizes.values())
        lines += [f"{name}: {kind}, {format_size(size)}" for kind, size in sizes.items()]
    return [f"{root}, {format_size(total) if total else 'no packed weights'}", *lines]


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
