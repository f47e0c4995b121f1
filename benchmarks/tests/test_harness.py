"""Rehearses the benchmark suite on a tiny random model, and checks the floor's counting. Nothing here judges speed."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from benchmarks.harness import report
from benchmarks.harness.floor import Sizes, Work, decoding_work, least_work, prefill_flops
from benchmarks.harness.machine import peak_memory
from benchmarks.harness.ratios import measured_ratios
from benchmarks.harness.results import Results
from benchmarks.peers.llama_cpp import BATCHED, LlamaCpp
from tests.support import DOCUMENTS, tiny_model

ROOT = Path(__file__).parents[2]
SIZES = Sizes(layers=3, layer_weights=1000, hidden=10, query_width=8, key_width=4, vocabulary=50, itemsize=2)
# Stands in for llama-batched-bench. It is fastest at batch 2 with flash attention off.
STAND_IN = f"""#!{sys.executable}
import json, sys
given = dict(zip(sys.argv[1:], sys.argv[2:]))
for size in map(int, given["-npl"].split(",")) if "-npl" in given else ():
    prompts, token = 1 if "-pps" in sys.argv else size, (1 if size == 2 else 3) + (given["-fa"] == "on")
    print(json.dumps(dict(n_kv_max=0, pl=size, t_pp=5 * prompts, t_tg=token * size * int(given["-ntg"]))))
"""


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory, model_folder):
    """The folder that a run wrote. It has llama.cpp's batched program and lacks its look-up program."""
    folder = tmp_path_factory.mktemp("bench")
    (folder / "data.jsonl").write_text("".join(json.dumps({"document": text}) + "\n" for text in DOCUMENTS))
    (folder / BATCHED).write_text(STAND_IN)
    (folder / BATCHED).chmod(0o755)
    (folder / "model.gguf").touch()
    paths = {"model": model_folder, "data": folder / "data.jsonl", "output": folder / "out"}
    paths |= {"llama-cpp": folder, "gguf": folder / "model.gguf"}
    sizes = "--rounds 1 --new-tokens 4 --scale-articles 2 --rate-size 64 --llama-batch-sizes 2,4"
    sizes += " --kernel-documents 2 --kernel-keys 64 --kernel-seconds 0 --reference-dtype float32"
    chosen = "not (beam_search or contextcite or copy_mixture or batch_8 or batch_32)"
    command = [sys.executable, "-m", "pytest", "benchmarks/speed", "-p", "no:cacheprovider", "--benchmark-quiet"]
    command += ["-k", chosen + (" and not vLLM" if find_spec("vllm") else ""), *sizes.split()]
    command += [f"--{name}={path}" for name, path in paths.items()]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(command, cwd=ROOT, env=environment | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder / "out"


@pytest.fixture
def run(rehearsal):
    (path,) = rehearsal.glob("*.json")
    return Results.read(path)


def ratios_of(run):
    return {(r.test, r.over, r.under, r.figure): values or missing for r, values, missing in measured_ratios(run)}


def test_a_run_reports_every_goal_and_figure(run, rehearsal):
    ratios, sides = ratios_of(run), run.sides()
    for key in [
        ("summaries", "reference", "attribution-cd", "seconds"),
        ("summaries", "attribution-cd", "floor", "seconds"),
        ("summaries", "llama.cpp", "attribution-cd", "seconds"),
        ("summaries", "llama.cpp", "plain", "seconds"),
        ("one_article", "llama.cpp", "ours", "seconds"),
        ("one_article", "transformers", "ours", "first_token_seconds"),
        ("speculation", "on, batch 2", "off, batch 2", "seconds"),
        ("scale", "tenfold", "base", "peak_bytes" if sys.platform == "linux" else "seconds"),
        ("kernel", "product, prefill, twin", "product, prefill", "seconds"),
        *(("ablation", f"no {part}", "whole", "seconds") for part in ("batching", "cache sharing", "fusion")),
    ]:
        (value,) = ratios[key]
        assert value > 0
    assert sides["float32", "attribution-cd"][0]["equal_tokens"] == [8, 8]
    assert sides["summaries", "reference"][0]["equal_summaries"][1] == len(DOCUMENTS)
    assert sides["summaries", "reference"][0]["settings"] == "float32"
    assert sides["scale", "tenfold"][0]["count"] == 20
    assert "| at least 15 |" in (rehearsal / "table.md").read_text("utf-8")
    assert ElementTree.parse(rehearsal / "chart.svg").getroot().tag.endswith("svg")
    assert run.options["data"] == "data.jsonl"


def test_llama_cpp_runs_at_its_best_settings_and_by_its_own_clock(run):
    (batched,), (alone,) = run.sides()["summaries", "llama.cpp"], run.sides()["one_article", "llama.cpp"]
    assert (batched["count"], batched["seconds"]) == (2, 5 + 4 * 1) and batched["settings"].endswith("off")
    assert (alone["first_token_seconds"], alone["seconds"]) == (5, 3)


def test_a_llama_cpp_that_times_nothing_is_an_error(tmp_path):
    (tmp_path / BATCHED).write_text("#!/bin/sh\necho out of room\n")
    (tmp_path / BATCHED).chmod(0o755)
    with pytest.raises(RuntimeError, match="out of room"):
        LlamaCpp(tmp_path / BATCHED, tmp_path / "model.gguf", 1, False).batch(10, 2, 1, "on")


def test_missing_peers_are_reported(run, rehearsal):
    table = (rehearsal / "table.md").read_text("utf-8")
    assert ratios_of(run)["one_article", "llama.cpp look-up", "ours", "seconds"] == "llama.cpp look-up"
    assert "| missing: llama.cpp look-up (--llama-cpp has no llama-lookup) |" in table
    for peer, module in (("vLLM", "vllm"), ("flash-attn", "flash_attn")):
        if not find_spec(module):
            assert peer in run.missing_peers and f"| missing: {peer} (not installed) |" in table


def test_the_report_is_redrawn_and_no_ratio_spans_two_runs(run, rehearsal, tmp_path):
    report.main([*map(str, rehearsal.glob("*.json")), "-o", str(tmp_path)])
    for name in ("table.md", "chart.svg"):
        assert (tmp_path / name).read_bytes() == (rehearsal / name).read_bytes()

    sides, paths = run.sides(), [tmp_path / "ours.json", tmp_path / "theirs.json"]
    for side, path in zip(("attribution-cd", "reference"), paths, strict=True):
        run.measurements = sides["summaries", side]
        run.save(path)
    report.main([*map(str, paths), "-o", str(tmp_path)])
    table = (tmp_path / "table.md").read_text("utf-8")
    assert "attribution-cd / floor" in table and "| reference |" in table
    assert "reference / attribution-cd" not in table and not (tmp_path / "chart.svg").exists()


def test_another_format_is_refused(tmp_path, capsys):
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "run.json"), "-o", str(tmp_path)])
    assert "is not a benchmark file of format 1" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="reads Linux's resident set")
def test_a_peak_forgets_the_one_before():
    large, small = {}, {}
    for figures, size in ((large, 2**28), (small, 2**26)):
        with peak_memory(figures):
            torch.ones(size, dtype=torch.uint8)
    assert large["added_bytes"] > 0.9 * 2**28 and 0.9 * 2**26 < small["added_bytes"] < 2**27


def test_prefill_counts_each_prefix_once():
    token, key = 2 * (2 * 1000 + 2 * 10 * 4), 4 * 8 * 2
    assert prefill_flops(SIZES, [[1, 2, 3, 4]]) == 3 * token + (1 + 2 + 3) * key
    prompts = [[1, 2, 3, 4], [9, 9], [1, 2, 7, 8, 9], [1, 2, 3, 4]]
    assert prefill_flops(SIZES, prompts) == (3 + 1 + 2) * token + (1 + 2 + 3 + 1 + 3 + 4) * key


def test_decoding_reads_a_pairs_prefix_once_and_the_weights_once_a_step():
    base, guided, weights = [1, 2, 3, 4], [1, 2, 3, 7, 8], 3 * 1000 + 10 * 50
    document = [[base], [guided, base]]
    keys = (4 + 5) + (6 + 8)  # two steps of the draft, and two of the pair
    alone = decoding_work(SIZES, [document], new_tokens=2, batch_size=32)
    assert alone == Work(flops=6 * 2 * weights, hidden_bytes=4 * 2 * weights, cache_bytes=keys * 2 * 3 * 4 * 2)
    assert decoding_work(SIZES, [document] * 8, 2, 4).per(8) == alone._replace(hidden_bytes=alone.hidden_bytes / 4)
    assert least_work(SIZES, [document], 2, 32).flops == alone.flops + prefill_flops(SIZES, [base, guided])


def test_weight_reads_count_only_where_products_do_not_hide_them():
    assert Work(600, 20, 10).seconds(matrix_rate=100, bandwidth=10) == 6 + 1
    assert Work(600, 90, 10).seconds(matrix_rate=100, bandwidth=10) == 9 + 1


@pytest.mark.parametrize(("family", "weights"), [("llama", 64 * (2 * 64 + 2 * 32 + 3 * 88)), ("gpt2", 12 * 64 * 64)])
def test_sizes_count_a_layers_matrices(family, weights):
    assert Sizes.of(tiny_model(family)).layer_weights == weights


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/release/*/benchmark.json")), ids=lambda path: path.parent.name)
def test_a_releases_run_is_still_drawn(path, tmp_path):
    report.main([str(path), "-o", str(tmp_path)])
    assert "reference / attribution-cd" in (tmp_path / "table.md").read_text("utf-8")
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")
