"""Guessing ahead must change the number of steps and nothing else."""

import random
from dataclasses import replace

import pytest
import torch

from faithsum_fast import FaithsumError, Summarizer, generate
from faithsum_fast.attribution.attention import head_weights
from faithsum_fast.engine.config import EngineConfig
from faithsum_fast.engine.requests import Generate, Rule, single
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.ops.backend import native
from tests.support import new_engine, opening, prepare, recorded_steps, run_on, tiny_bart, tiny_model

RULES = {
    "plain": Rule(),
    "penalty": Rule(penalty=3.0),
    "contrast": Rule(alpha=1.0, penalty=1.5),
    "guidance": Rule(alpha=0.5, penalty=1.5, convention="transformers"),
    "adaptive": Rule(alpha=0.1, adaptive=True),
    "dola": Rule(dola_layers=(0, 1), penalty=1.2, convention="transformers"),
}


def run(model, requests, overhead_rows):
    return run_on(new_engine(model, overhead_rows=overhead_rows), map(single, requests))


def random_request(model, rule, rng):
    prompt, most = rng.choices(range(3, 600), k=rng.choice([12, 90])), rng.randint(8, 24)
    negative = prompt[: rng.choice([1, len(prompt) - 2])] if rule.alpha else None
    pooling = Pooling([(0, 4), (4, 9), (10, len(prompt))], head_weights(model.config, "all"))
    return Generate(prompt, most, rng.randint(0, most), range(90), negative, rule=rule, pooling=pooling)


def assert_guesses_change_nothing(model, rule, rng, count):
    requests = [random_request(model, rule, rng) for _ in range(count)]
    expected = run(model, requests, 0)
    # The true tokens with some spoilt, and more after the end, so that guesses fail at every depth.
    hints = [[rng.randrange(600) if rng.random() < 0.15 else t for t in each.tokens] + [7] * 9 for each in expected]
    found = run(model, [replace(each, draft_hint=hint) for each, hint in zip(requests, hints, strict=True)], 10_000)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours[:2] == theirs[:2]
        torch.testing.assert_close(ours.mass, theirs.mass, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
@pytest.mark.parametrize("rule", RULES)
def test_tokens_stops_and_sentence_mass_are_unchanged(family, rule):
    assert_guesses_change_nothing(prepare(tiny_model(family)), RULES[rule], random.Random(rule), 6)


def test_on_every_set_of_kernels(device):
    assert_guesses_change_nothing(prepare(tiny_model("llama", device=device)), RULES["contrast"], random.Random(1), 1)


def test_right_guesses_save_steps_until_the_batch_fills(llama):
    model, request = prepare(llama), Generate([5, 6, 7, 8], 20)
    (expected,) = run(model, [request], 0)
    hinted, overhead = replace(request, draft_hint=expected.tokens), EngineConfig.of(model).overhead_rows
    with recorded_steps() as steps:
        run(model, [hinted], overhead)
    assert len(steps) <= 5 and max(step.reads for step in steps) == min(12, EngineConfig.of(model).free_rows)
    with recorded_steps() as steps:
        run(model, [hinted] * 32, overhead)
    assert [step.reads for step in steps] == [32] * 20


def test_the_likeliest_guesses_get_the_free_rows(llama):
    model = prepare(llama)
    # A longer match makes a likelier guess.
    requests = [Generate([9], 9, draft_hint=[1, 2, 3]), Generate([5, 6, 7, 8], 9, draft_hint=[20, 21, 22, 23])]

    def recipe():
        yield requests

    with recorded_steps() as steps:
        run_on(new_engine(model, free_rows=9), [recipe()])
    assert steps[0].tokens[: steps[0].reads].tolist() == [9, 1, 8, 20, 21, 22]  # the 5 tokens leave 4 rows


def test_the_longest_match_is_followed():
    def guesses(written, most, least_chance):
        lookup = native.Lookup([1, 2, 3, 40, 41, 42, 43, 9, 3, 50, 0], [60, 61, 62])
        for token in written:
            lookup.append(token)
        return lookup.guesses(most, least_chance)

    assert guesses([], 9, 0.01) == [60, 61, 62]
    assert guesses([2, 3], 3, 0.01) == [40, 41, 42]
    assert guesses([2, 3], 9, 0.4) == [40]
    assert guesses([9, 3], 2, 0.01) == [50, 0]
    assert guesses([77, 3], 1, 0.01) == [40]  # the first of two equal matches
    assert guesses([77], 9, 0.01) == []


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_k": 2, "temperature": 0.2}, {"guidance_scale": 1.5}], ids=str
)
def test_generate_guesses_for_a_single_row(smol, options):
    model, tokenizer = smol
    inputs = tokenizer("One, two, three, four, five. " * 3, return_tensors="pt")
    options = options | {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(0)
    expected = model.generate(**inputs, **options)
    torch.manual_seed(0)
    with recorded_steps() as steps:
        found = generate(model, **inputs, **options)
    assert torch.equal(found.sequences, expected.sequences) and len(steps) < len(found.logits)
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=1e-3)


def test_generate_guesses_with_an_encoder():
    model, ids = tiny_bart(), torch.tensor([[1, 50, 60, 70, 2]])
    options = {"num_beams": 1, "max_new_tokens": 30, "min_new_tokens": 30, "sequence_bias": [[[50], 100.0]]}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    found, expected = generate(model, ids, **options), model.generate(ids, **options)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=1e-4)


def test_the_option(smol):
    summarizer, results, counts = Summarizer(*smol), [], []
    for speculate in (None, False):
        summarizer.clear_cache()
        with recorded_steps() as steps:
            results.append(summarizer.summarize(opening(0, 3), max_new_tokens=16, speculate=speculate))
        counts.append(len(steps))
    assert results[0].token_ids == results[1].token_ids and counts[0] < counts[1]
    assert results[0].scores == pytest.approx(results[1].scores, rel=1e-4)
    with pytest.raises(FaithsumError, match="speculate must be True or False"):
        summarizer.summarize("Text.", speculate="no")
