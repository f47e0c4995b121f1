"""A draft model must change the number of steps and nothing else."""

import json
import pickle
import random
from copy import deepcopy
from dataclasses import replace
from functools import cache

import pytest
import torch
from click.testing import CliRunner

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.cli import main
from faithsum_fast.engine.config import EngineConfig, Quota
from faithsum_fast.engine.drafting import DraftModel
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.requests import Generate, single
from faithsum_fast.kvcache.budget import Footprint
from faithsum_fast.models.prepare import convert
from tests.engine.test_engine import assert_no_leak
from tests.engine.test_speculation import RULES, random_request, run
from tests.support import DOCUMENTS, new_engine, prepare, recorded_steps, run_on, tiny_bart, tiny_model


def confident(module, noise=0.0):
    """A copy that prefers the same tokens, but is sure of them. With noise it is often wrong."""
    module, _ = deepcopy(module), torch.manual_seed(0)
    weight = module.get_output_embeddings().weight.data
    weight.add_(noise * weight.std() * torch.randn_like(weight)).mul_(50)
    draft = convert(module)
    draft.weight_bytes //= 20  # or it would seem too costly to use
    return draft


@pytest.fixture(scope="module")
def drafts(llama):
    return {"same": confident(llama), "noisy": confident(llama, 0.3), "other": confident(tiny_model("gpt2"))}


def drafting(model, draft, **config):
    return Engine(model, replace(EngineConfig.of(model), **{"free_rows": 16} | config), DraftModel("draft", draft))


def run_counted(engine, requests):
    """The results, the main model's steps, and the draft model's passes."""
    steps = []
    engine.before_step = steps.append
    with recorded_steps() as passes:
        results = run_on(engine, map(single, requests))
    return results, steps, [each for each in passes if each.keys is not engine.runner.pool.keys]


@pytest.mark.parametrize("draft", ["noisy", "other"])
@pytest.mark.parametrize("rule", RULES)
def test_tokens_stops_and_sentence_mass_are_unchanged(llama, drafts, rule, draft):
    model, rng = prepare(llama), random.Random(rule)
    requests = [random_request(model, RULES[rule], rng) for _ in range(3)]
    found, _, passes = run_counted(drafting(model, drafts[draft]), requests)
    assert passes
    for ours, theirs in zip(found, run(model, requests, 0), strict=True):
        assert ours[:2] == theirs[:2]
        torch.testing.assert_close(ours.mass, theirs.mass, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("rule", ["plain", "penalty", "contrast"])
def test_a_perfect_draft_follows_the_rule_and_reads_a_prompt_once(llama, drafts, rule):
    model, prompt = prepare(llama), random.Random(0).choices(range(3, 600), k=90)
    request = Generate(prompt, 30, 30, range(90), prompt[:-2] if RULES[rule].alpha else None, rule=RULES[rule])
    engine = drafting(model, drafts["same"], step_tokens=32)
    _, steps, passes = run_counted(engine, [request])
    assert sum(step.inside is not None for step in steps) <= 6
    assert sum(len(each.tokens) - each.reads for each in passes) in range(89, 93)
    assert not any(each.prefill_plan for each in run_counted(engine, [request])[2])


def test_keys_of_other_tokens_in_the_same_slots_are_computed_again(llama, drafts):
    """The prompts differ in their first token alone, and each takes the slots of the one before."""
    model, prompt = prepare(llama), random.Random(0).choices(range(3, 600), k=40)
    engine = drafting(model, drafts["same"])
    for first in range(5, 8):
        _, steps, passes = run_counted(engine, [Generate([first, *prompt], 15)])
        assert len(steps) <= 3 and passes[0].prefill_plan.rows == 41
        engine.scheduler.cache.evict()


def test_it_backs_off_in_a_full_batch_and_when_it_is_wrong(llama, drafts):
    model = prepare(llama)
    assert not run_counted(drafting(model, drafts["same"]), [Generate([5, 6 + n], 8) for n in range(9)])[2]
    late = [Generate([5 + n] * 900, 8) for n in range(2)]  # too few tokens are left to pay for the prefill
    assert not run_counted(drafting(model, drafts["same"], step_tokens=2000), late)[2]
    assert 0 < len(run_counted(drafting(model, drafts["other"]), [Generate([5, 6], 100)])[2]) < 40
    engine = drafting(model, drafts["same"])
    engine.run(single(Generate([5, 6], 8)), engine.quota(speculate=False))
    assert not engine.drafter.runner.pool.capacity


@pytest.mark.parametrize("sizes", [{"vocab_size": 300}, {"vocab_size": 2000}, {"max_position_embeddings": 16}], ids=str)
def test_a_draft_with_other_limits(llama, sizes):
    model, requests = prepare(llama), [Generate([5, 6], 9), Generate([5, 599], 9), Generate([5] * 20, 9)]
    found, *_ = run_counted(drafting(model, confident(tiny_model("gpt2", **sizes))), requests)
    assert found == run(model, requests, 0)


def test_a_draft_that_overflows_only_guesses_nothing(llama):
    model, requests = prepare(llama), [Generate([5, 6], 9)]
    assert run_counted(drafting(model, confident(llama, float("nan"))), requests)[0] == run(model, requests, 0)


def two_passes(seed):
    rng = random.Random(seed)
    prompt = [5, 6, 7, *rng.choices(range(3, 600), k=rng.choice([1, 9, 30]))]
    (first,) = yield [Generate(prompt, rng.randint(1, 16), end_tokens=range(30), pin_prompt=True)]
    guided = prompt[: rng.randint(0, len(prompt))] + first.tokens
    (final,) = yield [Generate(guided, 16, negative=prompt, rule=RULES["contrast"], draft_hint=first.tokens)]
    return first.tokens, final.tokens


@cache
def alone(model, seed):
    return run_on(new_engine(model, overhead_rows=0), [two_passes(seed)])[0]


@pytest.mark.parametrize("seed", range(8))
def test_survivors_of_cancelling_evicting_and_shortages_equal_their_runs_alone(llama, drafts, seed, monkeypatch):
    model, rng, submitted, passes = prepare(llama), random.Random(seed), [], []
    choices = {"step_tokens": [7, 64], "free_rows": [10, 16], "overlap": [False, True], "kept_slots": [0, 90, 400]}
    engine = drafting(model, drafts["noisy"], **{name: rng.choice(values) for name, values in choices.items()})
    quota, forward = Quota(rng.choice([1, 3]), rng.choice([260, 5000])), drafts["noisy"].forward

    def fail_once(batch):
        passes.append(None)
        if len(passes) == 2:
            raise torch.OutOfMemoryError
        return forward(batch)

    monkeypatch.setattr(drafts["noisy"], "forward", fail_once)
    for _ in range(80):
        action, unfinished = rng.random(), [handle for handle, _ in submitted if not handle.done()]
        if action < 0.05 or not unfinished:
            submitted.append((engine.submit(two_passes(own := rng.randrange(6)), quota), own))
        elif action < 0.1 and unfinished:
            engine.cancel(rng.choice(unfinished[:3]))
        elif action < 0.15:
            engine.clear_cache()
        else:
            engine.step()
    while engine.step():
        pass
    assert len(passes) > 2
    for handle, own in submitted:
        assert handle.cancelled() or handle.result(0) == alone(model, own)
    engine.close(quota)
    assert_no_leak(engine)
    assert engine.drafter.runner.pool.resident_slots <= engine.config.kept_slots
    engine.clear_cache()
    assert not engine.drafter.runner.pool.capacity


def test_it_counts_in_the_budget(llama, drafts):
    model, draft = prepare(llama), drafts["same"]
    alone, both = (engine.quota(memory=2**28) for engine in (Engine(model), drafting(model, draft)))
    assert both.slot_bytes == alone.slot_bytes + Footprint.of(draft).slot_bytes
    assert both.cache_tokens < 0.8 * alone.cache_tokens
    with pytest.raises(FaithsumError, match=r"no room for the cache.*draft model"):
        drafting(model, draft).quota(memory=2**20)


def test_the_keyword(tokenizer, model_folder):
    llama = tiny_model("llama")  # the shared one may have hooks of transformers' by now, which cannot be pickled
    options = {"max_new_tokens": 8, "repetition_penalty": 1.3}
    expected = Summarizer(llama, tokenizer).summarize(DOCUMENTS[0], **options)
    own = Summarizer.from_pretrained(model_folder, "float32", draft_model=model_folder)
    for summarizer in (own, pickle.loads(pickle.dumps(Summarizer(llama, tokenizer, draft_model=model_folder)))):
        found = summarizer.summarize(DOCUMENTS[0], **options)
        assert found.token_ids == expected.token_ids and found.scores == pytest.approx(expected.scores, rel=1e-4)
        assert found.settings["draft_model"] == model_folder and "draft_model" not in expected.settings
        assert summarizer._engine()[0].drafter.runner.pool.capacity


def test_the_flag_is_stored_and_resumed(model_folder, tmp_path):
    rows, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    command = ["summarize", str(rows), "-o", str(output), "--resume"]
    first = ["--model", model_folder, "--draft-model", model_folder, "--max-new-tokens", "4"]
    for count, flags in ((1, first), (2, [])):
        rows.write_text("".join(json.dumps({"document": each}) + "\n" for each in DOCUMENTS[:count]))
        assert CliRunner().invoke(main, command + flags).exit_code == 0
    stored = [json.loads(line)["settings"]["draft_model"] for line in output.read_text().splitlines()]
    assert stored == [model_folder] * 2


def test_refusals(llama, tokenizer, bart_tokenizer, model_folder, tmp_path):
    with pytest.raises(FaithsumError, match="only with a decoder-only model"):
        Summarizer(tiny_bart(), bart_tokenizer, draft_model=model_folder)
    other = tokenizer.train_new_from_iterator(["other words altogether"], 300)
    for module, own, message in ((tiny_bart(), tokenizer, "must be decoder-only"), (llama, other, "another tokenizer")):
        module.save_pretrained(folder := tmp_path / type(module).__name__)
        own.save_pretrained(folder)
        with pytest.raises(FaithsumError, match=message):
            Summarizer(llama, tokenizer, draft_model=folder)
