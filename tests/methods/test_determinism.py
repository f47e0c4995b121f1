"""On the CPU, a result is the same bit for bit, however the work was batched."""

import json
import random
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.attribution.attention import head_weights
from faithsum_fast.cli.summarize import summarize
from faithsum_fast.engine.requests import Generate, Rule, single
from faithsum_fast.engine.sampler import log_odds
from faithsum_fast.methods.determinism import require_determinism
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.ops.backend import TWIN, use_backend
from tests.support import DOCUMENTS, new_engine, prepare, run_on, tiny_bart, tiny_model

RULES = [Rule(), Rule(alpha=1.0, penalty=1.5), Rule(alpha=0.1, adaptive=True), Rule(dola_layers=(0, 1))]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("seed", "family"), list(enumerate(["llama", "mistral", "qwen3"])))
def test_tokens_and_mass_do_not_depend_on_the_schedule(seed, family):
    rng, model = random.Random(seed), prepare(tiny_model(family, torch.bfloat16))
    document, requests = rng.choices(range(3, 600), k=600), []
    for rule in RULES:
        prompt = document[: rng.choice([30, 250, 505, 600])] + rng.choices(range(3, 600), k=3)
        pooling = Pooling([(0, 4), (4, 29), (29, len(prompt))], head_weights(model.config, "all"))
        requests.append(Generate(prompt, 12, 12, [2], prompt[:-2] if rule.alpha else None, rule=rule, pooling=pooling))
    with threads(1):
        alone = [run_on(new_engine(model, overhead_rows=0), [single(request)])[0] for request in requests]

    for count in (2, 3):
        engine = new_engine(model, overhead_rows=10_000, step_tokens=rng.choice([97, 333, 1056]))
        for _ in ("cold", "cached"):
            order = rng.sample(range(len(requests)), len(requests))
            hints = [[rng.randrange(600) if rng.random() < 0.15 else t for t in alone[i].tokens] for i in order]
            hinted = [replace(requests[i], draft_hint=hint) for i, hint in zip(order, hints, strict=True)]
            with threads(count):
                found = run_on(engine, map(single, hinted))
            for index, ours in zip(order, found, strict=True):
                assert ours.tokens == alone[index].tokens
                assert torch.equal(ours.mass, alone[index].mass)


@pytest.mark.parametrize(("kind", "quantize"), [("llama", None), ("llama", "int8"), ("qwen2", "int4"), ("bart", None)])
def test_results_are_equal_alone_and_together(tokenizer, bart_tokenizer, kind, quantize):
    options = {"deterministic": True, "max_new_tokens": 10}
    if kind == "bart":
        summarizer, options = Summarizer(tiny_bart().bfloat16(), bart_tokenizer), options | {"num_beams": 3}
    else:
        summarizer = Summarizer(tiny_model(kind, torch.bfloat16), tokenizer, quantize)
    with threads(1):
        alone = list(summarizer.summarize(DOCUMENTS, batch_size=1, speculate=False, **options))
    summarizer.clear_cache()
    with threads(3):
        together = list(summarizer.summarize(DOCUMENTS, **options))
    for ours, theirs in zip(together, alone, strict=True):
        assert ours.error is None
        assert ours.settings["deterministic"] is True
        assert (ours.token_ids, ours.citations) == (theirs.token_ids, theirs.citations)


def test_log_odds_of_a_row_are_the_same_alone(two_threads):
    logits = torch.randn(24, 50_000, generator=torch.Generator().manual_seed(0))
    alone, together = (log_odds(lambda rows: logits[rows], range(24), [5] * 24, at_once) for at_once in (1, 24))
    assert torch.equal(alone, together)


def test_what_cannot_keep_the_promise_is_refused(llama, tokenizer):
    with pytest.raises(FaithsumError, match="only for Llama"):
        Summarizer(tiny_model("gpt2"), tokenizer).summarize(DOCUMENTS[0], deterministic=True)
    with use_backend(TWIN), pytest.raises(FaithsumError, match="torch multiplies"):
        Summarizer(tiny_model("llama"), tokenizer).cite(DOCUMENTS[0], "It rained.", deterministic=True)
    with pytest.raises(FaithsumError, match="True or False"):
        Summarizer(llama, tokenizer).summarize(DOCUMENTS[0], deterministic="yes")
    with pytest.raises(FaithsumError, match="only on the CPU"):
        require_determinism(SimpleNamespace(device=torch.device("cuda")), None)
    with pytest.raises(FaithsumError, match="BART checker"):
        require_determinism(prepare(llama), SimpleNamespace(deterministic=False))


@pytest.mark.parametrize("begun", [["--deterministic"], []])
def test_the_flag_is_recorded_and_resumed(model_folder, tmp_path, begun):
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    common = [str(rows), "-o", str(out), "--model", model_folder, "--device", "cpu", "--max-new-tokens", "2"]
    for count, flags in ((1, begun), (2, ["--resume"])):
        rows.write_text("".join(json.dumps({"document": text}) + "\n" for text in DOCUMENTS[:count]))
        result = CliRunner().invoke(summarize, common + flags)
        assert result.exit_code == 0, result.output
    recorded = [json.loads(line)["settings"].get("deterministic", False) for line in out.read_text().splitlines()]
    assert recorded == [bool(begun)] * 2
