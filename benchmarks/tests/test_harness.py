"""Rehearses the benchmark suite on a tiny random model, and checks the floor's counting. Nothing here judges speed."""

import json
import os
import subprocess
import sys
from argparse import ArgumentTypeError
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from benchmarks.harness import report
from benchmarks.harness.floor import Sizes, Work, decoding_work, least_work, prefill_flops
from benchmarks.harness.machine import peak_memory
from benchmarks.harness.probe import Probe
from benchmarks.harness.ratios import headlines, measured_ratios
from benchmarks.harness.results import Results
from benchmarks.peers.base import Prompt
from benchmarks.peers.catalogue import Candidate
from benchmarks.peers.llama_cpp import BATCHED, LOOKUP, LlamaCpp
from benchmarks.peers.missing import missing_peers
from tests.support import DOCUMENTS, tiny_model

ROOT = Path(__file__).parents[2]
SIZES = Sizes(layers=3, layer_weights=1000, hidden=10, query_width=8, key_width=4, vocabulary=50, itemsize=2)
# Stands in for llama.cpp's programs. It is fastest on fast.gguf, at batch 2, with flash attention off and 8 guesses.
STAND_IN = f"""#!{sys.executable} -S
import sys
given = dict(zip(sys.argv[1:], sys.argv[2:]))
prefill, flash = 5 if given.get("-m", "").endswith("fast.gguf") else 50, given.get("-fa") == "on"
if size := int(given.get("-npl", 0)):
    prompts, steps = 1 if "-pps" in sys.argv else size, ((1 if size == 2 else 3) + flash) * size * int(given["-ntg"])
    print('{{"n_kv_max": 0, "t_pp": %d, "t_tg": %d}}' % (prefill * prompts, steps))
elif guesses := int(given.get("--spec-draft-n-max", -1)) + 1:
    written = int(given["-n"]) + 1
    print("encoded", int(given["-c"]) - written - guesses - 15, "tokens in", prefill, "seconds")
    print("decoded", written, "tokens in", ((2 if guesses == 9 else 3) + flash) * (written - 1), "seconds")
"""


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory, model_folder):
    """The folder that a run wrote. It has two 8-bit peers, a 16-bit one with all its settings, and no 4-bit one."""
    folder = tmp_path_factory.mktemp("bench")
    (folder / "data.jsonl").write_text("".join(json.dumps({"document": text}) + "\n" for text in DOCUMENTS))
    for name in (BATCHED, LOOKUP, "slow.gguf", "fast.gguf"):
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    paths = {"model": model_folder, "data": folder / "data.jsonl", "output": folder / "out", "llama-cpp": folder}
    peers = [(8, "slow.gguf:flash=on:batch=1:guesses=0"), (8, "fast.gguf:batch=4,2")]
    peers += [(16, "slow.gguf:flash=on:batch=1:guesses=0")]
    sizes = "--rounds 1 --new-tokens 4 --scale-articles 2 --rate-size 64 --positions 1"
    sizes += " --kernel-documents 2 --kernel-keys 64 --kernel-seconds 0 --reference-dtype float32"
    chosen = "not (beam_search or contextcite or copy_mixture or batch_8 or batch_32)"
    chosen += " and not (test_command and ours and not int8) and not (test_divergence and peer)"
    command = [sys.executable, "-m", "pytest", "benchmarks/speed", "-p", "no:cacheprovider", "--benchmark-quiet"]
    command += ["-k", chosen + (" and not vLLM" if find_spec("vllm") else ""), *sizes.split()]
    command += [f"--{name}={path}" for name, path in paths.items()]
    command += [f"--peer={bits}:llama.cpp:{folder}/{rest}" for bits, rest in peers]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_ASSETS_CACHE": str(folder / "assets")}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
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
        ("summaries", "reference", "default", "seconds"),
        ("summaries", "default", "default, int8", "seconds"),
        ("summaries", "16-bit peer", "plain", "seconds"),
        ("summaries", "8-bit peer", "plain, int8", "seconds"),
        ("one_article", "8-bit peer", "ours, int8", "article_seconds"),
        ("one_article", "8-bit peer", "ours, int8", "first_token_seconds"),
        ("one_article", "16-bit peer", "ours", "seconds"),
        ("command", "8-bit peer", "ours, int8", "seconds"),
        ("one_article", "transformers", "ours", "first_token_seconds"),
        ("speculation", "on, batch 2", "off, batch 2", "seconds"),
        ("scale", "tenfold", "base", "peak_bytes" if sys.platform == "linux" else "seconds"),
        ("kernel", "product, prefill, twin", "product, prefill", "seconds"),
        *(("ablation", f"no {part}", "whole", "seconds") for part in ("batching", "cache sharing", "fusion")),
    ]:
        (value,) = ratios[key]
        assert value > 0
    assert 0.5 < ratios["one_article", "ours, int8", "ours", "weight_bytes"][0] < 1
    assert 0 < sides["divergence", "ours"][0]["divergence"] < sides["divergence", "ours, int8"][0]["divergence"] < 0.1
    assert sides["float32", "attribution-cd"][0]["equal_tokens"] == [8, 8]
    assert sides["summaries", "reference"][0]["equal_summaries"][1] == len(DOCUMENTS)
    assert sides["summaries", "reference"][0]["settings"] == "float32"
    assert sides["scale", "tenfold"][0]["count"] == 20
    assert "| at least 15 |" in (rehearsal / "table.md").read_text("utf-8")
    assert ElementTree.parse(rehearsal / "chart.svg").getroot().tag.endswith("svg")
    assert run.options["data"] == "data.jsonl"


def test_the_fastest_peer_runs_at_its_best_settings_and_by_its_own_clock(run):
    (batched,), (alone,) = run.sides()["summaries", "8-bit peer"], run.sides()["one_article", "8-bit peer"]
    assert (batched["count"], batched["seconds"]) == (2, 5 + 3 * 1)
    assert batched["settings"] == "llama.cpp, fast.gguf, flash=off, batch=2"
    assert (alone["first_token_seconds"], alone["seconds"], alone["article_seconds"]) == (5, 2, 5 + 3 * 2)
    assert alone["settings"] == "llama.cpp, fast.gguf, flash=off, guesses=8"


def test_a_dropped_peer_keeps_its_figure(run, rehearsal):
    (trial,) = [each for each in run.probe if each["work"] == "one article" and "slow.gguf" in each["peer"]]
    assert trial["seconds"] == 50 + 3 * 4
    assert f"| one article | {trial['peer']} | 62.0 s | 50.0 s |" in (rehearsal / "table.md").read_text("utf-8")


def test_a_probes_file_saves_trials_only_for_the_same_work(tmp_path):
    tried = []

    def trial(settings):
        tried.append(settings)
        return {"seconds": abs(int(settings["a"]) - 2) + int(settings["b"])}

    for new_tokens, trials in ((64, 4), (64, 4), (8, 8)):
        probe = Probe(tmp_path / "probe.json", {"new_tokens": new_tokens}, used := [])
        assert probe.fastest("work", "peer", {"a": "123", "b": "54"}, trial) == (4, {"a": "2", "b": "4"})
        assert (len(tried), len(used)) == (trials, 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model.gguf", "expected 16"),
        ("5:openvino:.", "expected 16"),
        ("8:openvino", "expected 16"),
        ("8:openvino:nowhere", "there is no nowhere"),
        ("8:openvino:.:flash=on", "not a setting of openvino"),
        ("8:llama.cpp:.:flash", "has no value"),
    ],
)
def test_a_badly_named_peer_is_refused(text, message):
    with pytest.raises(ArgumentTypeError, match=message):
        Candidate.parse(text)


def test_a_llama_cpp_that_times_nothing_is_an_error(tmp_path):
    for name in (BATCHED, LOOKUP):
        (tmp_path / name).write_text("#!/bin/sh\necho out of room\n")
        (tmp_path / name).chmod(0o755)
    options, prompt = {"llama_cpp": tmp_path, "llama_arguments": "", "articles": 1}, Prompt("a", [1])
    peer = LlamaCpp(tmp_path / "model.gguf", {"flash": "on", "batch": "1", "guesses": "0"}, options)
    for work, prompts in ((peer.many, [prompt]), (peer.alone, prompt)):
        with pytest.raises(RuntimeError, match="out of room"):
            work(prompts, 2)


def test_the_headline_names_the_peer_and_keeps_each_models_figure(run, rehearsal):
    other = Results.read(next(rehearsal.glob("*.json")))
    other.options["model"] = "maker/other"
    found = [(each.work, each.against) for each in headlines([run, other, run])]
    assert ("other, one article, plain, int8", "llama.cpp, 8-bit") in found
    assert ("other, 4 articles, attribution-cd", "transformers") in found
    assert len(found) == 2 * len(headlines([run]))


def test_missing_peers_are_reported(run, rehearsal, tmp_path):
    table = (rehearsal / "table.md").read_text("utf-8")
    assert ratios_of(run)["one_article", "4-bit peer", "ours", "article_seconds"] == "4-bit peer"
    assert "| missing: 4-bit peer (it needs --peer) |" in table
    unbuilt = missing_peers([Candidate.parse("8:llama.cpp:.")], tmp_path)
    assert unbuilt["8-bit peer"] == "llama.cpp: --llama-cpp has no llama-batched-bench"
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
    (tmp_path / "run.json").write_text('{"format": 3}')
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "run.json"), "-o", str(tmp_path)])
    assert "is not a benchmark file of format 1 to 2" in capsys.readouterr().err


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
