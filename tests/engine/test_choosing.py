"""Stopping, sampling and log-probabilities: each is a function of its own request alone."""

import math
import random
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.attribution.attention import head_weights
from faithsum_fast.engine.config import EngineConfig, Quota
from faithsum_fast.engine.drafting import DraftModel
from faithsum_fast.engine.draws import first_draw, nucleus, sample
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.requests import Generate, Rule, Search, single
from faithsum_fast.ops.attention_plan import Pooling
from tests.engine.test_engine import assert_no_leak, random_engine
from tests.engine.test_speculation import RULES
from tests.support import new_engine, prepare, recorded_steps, run_on, tiny_bart, tiny_model

PROMPT = [5, 6, 7, 8, 9, 10]


def run(model, *requests, **limits):
    return run_on(new_engine(model, **{"overhead_rows": 0} | limits), map(single, requests))


@dataclass(frozen=True)
class SumDivides:
    divisor: int

    def __call__(self, tokens):
        return sum(tokens) % self.divisor == 0


def random_request(model, seed):
    rng = random.Random(seed)
    prompt = [rng.choice([5, 6])] * 3 + rng.choices(range(3, 600), k=rng.choice([3, 70]))
    temperature, top_p = rng.choice([0, 0, 0.3, 1.5]), rng.choice([1, 0.8])
    rule = replace(rng.choice(list(RULES.values())), temperature=temperature, top_p=top_p)
    pooling = Pooling([(0, 2), (2, len(prompt))], head_weights(model.config, "all"))
    return Generate(
        prompt, rng.randint(1, 16), rng.choice([0, 4]), range(30), prompt[:-2] if rule.alpha else None, rule=rule,
        pooling=rng.choice([pooling, None]), stop=rng.choice([None, SumDivides(4), SumDivides(9)]),
        seed=rng.randrange(3), logprobs=rng.random() < 0.5,
    )  # fmt: skip


@cache
def alone(model, seed):
    return run(model, random_request(model, seed), recorded_rows=0)[0]


def hinted_requests(model, seeds, rng):
    """Most guesses are right, and they run on past the stop."""
    for seed in seeds:
        hint = [rng.randrange(600) if rng.random() < 0.1 else token for token in unstopped(model, seed)]
        yield replace(random_request(model, seed), draft_hint=hint)


@cache
def unstopped(model, seed):
    return run(model, replace(random_request(model, seed), stop=None))[0].tokens


def assert_as_alone(model, seeds, results):
    for seed, found in zip(seeds, results, strict=True):
        expected = alone(model, seed)
        assert (*found[:2], found.logprobs) == (*expected[:2], expected.logprobs)
        torch.testing.assert_close(found.mass, expected.mass, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("seed", range(16))
def test_any_mix_gives_the_results_of_running_alone(llama, seed):
    model, rng = prepare(llama), random.Random(seed)
    seeds, steps = rng.choices(range(40), k=10), iter(range(10**6))
    failures = rng.sample(range(1, 12), 2) if seed < 6 else ()
    engine = new_engine(model, batch_size=8, overlap=seed % 2) if failures else random_engine(model, rng)

    def fail_sometimes(_):
        if next(steps) in failures:
            raise torch.OutOfMemoryError

    engine.before_step = fail_sometimes
    requests = list(hinted_requests(model, seeds, rng))
    assert_as_alone(model, seeds, run_on(engine, map(single, requests), rng.choice([250, 5000])))
    assert_no_leak(engine)


def test_a_draft_model_changes_nothing(llama):
    model, steps = prepare(llama), []
    engine = Engine(model, replace(EngineConfig.of(model), batch_size=1, free_rows=16), DraftModel("itself", model))
    engine.before_step = steps.append
    results = run_on(engine, (single(random_request(model, seed)) for seed in range(24)))
    assert_as_alone(model, range(24), results)
    assert len(steps) < sum(len(each.tokens) for each in results)  # so some guesses were right
    assert_no_leak(engine)


def test_on_every_set_of_kernels(device):
    model = prepare(tiny_model("llama", device=device, num_hidden_layers=1))
    drawn = Generate(PROMPT, 4, negative=PROMPT[:2], rule=Rule(0.5, penalty=1.3, temperature=0.8, top_p=0.9), seed=3)
    requests = replace(drawn, logprobs=True, stop=lambda tokens: len(tokens) == 3), drawn, Generate(PROMPT, 4)
    (cut, whole, best), (expected,) = run(model, *requests, overlap=True), run(model, requests[2])
    assert cut.tokens == whole.tokens[:3] and whole.tokens != best.tokens == expected.tokens
    assert len(cut.logprobs) == 3 and max(cut.logprobs) < 0 and whole.logprobs is None


@pytest.mark.parametrize("limits", [{}, {"overhead_rows": 1000}, {"overlap": True}], ids=str)
def test_stop_sees_each_prefix_once_and_cuts_the_result(llama, limits):
    model, seen = prepare(llama), []
    request = Generate(PROMPT, 12, 3, pooling=Pooling([(0, 2), (2, 6)], head_weights(model.config, "all")))
    (whole,) = run(model, request := replace(request, logprobs=True))

    def stop(tokens):
        seen.append(tokens)
        return len(tokens) == 7

    with recorded_steps() as steps:
        (cut,) = run(model, replace(request, stop=stop, draft_hint=whole.tokens), **limits)
    assert seen == [whole.tokens[:length] for length in range(3, 8)]
    assert (cut.tokens, cut.finish_reason, cut.logprobs) == (whole.tokens[:7], "stop", whole.logprobs[:7])
    torch.testing.assert_close(cut.mass, whole.mass[:7])
    assert len(steps) < 7 if "overhead_rows" in limits else len(steps) == 7 + ("overlap" in limits)


def test_stop_sees_the_last_token_but_no_end_token(llama):
    model, seen = prepare(llama), []
    request = Generate(PROMPT, 4, rule=Rule(penalty=9.0))
    (whole,) = run(model, request)
    ended, never, last = run(
        model,
        replace(request, end_tokens=whole.tokens[2:3], stop=seen.append),
        replace(request, stop=lambda _: False),
        replace(request, stop=lambda tokens: len(tokens) == 4),
    )
    assert ended[:2] == (whole.tokens[:3], "stop") and seen == [whole.tokens[:1], whole.tokens[:2]]
    assert (never[:2], last[:2]) == ((whole.tokens, "length"), (whole.tokens, "stop"))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_failing_stop_costs_only_its_request(llama, overlap):
    engine = new_engine(prepare(llama), overhead_rows=0, overlap=overlap)
    stops, quota = (lambda tokens: 1 / (len(tokens) - 2) == 0, None), Quota(4, 1000)
    bad, good = (engine.submit(single(Generate(PROMPT, 6, stop=stop)), quota) for stop in stops)
    while engine.step():
        pass
    assert isinstance(bad.exception(0), ZeroDivisionError) and len(good.result(0).tokens) == 6
    assert_no_leak(engine)


def assert_follows(tokens, chances):
    """Pearson's test at about 1 in 10,000, with the rare tokens counted together."""
    counts, expected = torch.bincount(tokens, minlength=len(chances)).double(), chances.double() * len(tokens)
    assert not counts[expected == 0].any()
    common = expected >= 10
    counts, expected = (torch.cat([each[common], each[~common].sum()[None]]) for each in (counts, expected))
    assert common.sum() >= 4
    statistic = ((counts - expected) ** 2 / expected.clamp(min=1e-9)).sum()
    assert torch.special.gammaincc(common.sum().double() / 2, statistic / 2) > 1e-4


def warped(scores, temperature, top_p):
    return TopPLogitsWarper(top_p)(None, scores[None] / temperature)[0].softmax(0)


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (2, 0.6)])
@pytest.mark.parametrize("over", ["seeds", "indices"])
def test_draws_follow_the_softmax(temperature, top_p, over):
    scores, count = torch.randn(700, generator=torch.Generator().manual_seed(0)) * 2, 6000
    scores[::7] = -math.inf
    draws = np.array([first_draw(each) for each in range(count)]) if over == "seeds" else np.arange(count)
    tokens = sample(scores.repeat(count, 1), draws, np.full(count, float(temperature)), np.full(count, float(top_p)))
    assert_follows(tokens, warped(scores, temperature, top_p))


def test_the_engine_draws_from_the_final_scores(llama):
    with torch.no_grad():
        positive, negative = (llama(torch.tensor([prompt])).logits[0, -1] for prompt in (PROMPT, PROMPT[:2]))
    scores = 2 * positive - negative
    first, second = scores.topk(2).indices.tolist()
    scores[first] = -math.inf
    scores[PROMPT[-1]] *= 1 / 3 if scores[PROMPT[-1]] > 0 else 3
    rule = Rule(alpha=1.0, penalty=3.0, temperature=1.3, top_p=0.7)
    request = Generate(PROMPT, 1, 1, [first], PROMPT[:2], rule=rule, written=1, logprobs=True)
    results = run(prepare(llama), *(replace(request, seed=seed) for seed in range(1200)))
    tokens = torch.tensor([each.tokens[0] for each in results])
    assert_follows(tokens, warped(scores, 1.3, 0.7))
    assert second in tokens
    found = torch.tensor([each.logprobs[0] for each in results])
    torch.testing.assert_close(found, scores.log_softmax(0)[tokens], rtol=0, atol=1e-4)


@pytest.mark.parametrize("top_p", [0, 0.1, 0.55, 0.9, 0.999])
def test_top_p_keeps_what_transformers_keeps(top_p):
    scores = torch.randn(20, 500, generator=torch.Generator().manual_seed(1)) * 3
    scores[10:] = scores[10:].round()  # ties, of which transformers keeps as many, but any
    kept = nucleus(scores.softmax(1), torch.full((20,), top_p, dtype=torch.float64)) > 0
    expected = TopPLogitsWarper(top_p)(None, scores)
    assert torch.equal(scores.masked_fill(~kept, -math.inf).sort().values, expected.sort().values)
    assert kept.gather(1, scores.argmax(1, keepdim=True)).all()


def test_the_coldest_and_narrowest_sampling_is_greedy(llama):
    rules = Rule(), Rule(temperature=1e-300), Rule(temperature=5, top_p=0), Rule(top_p=0.3), Rule(temperature=1e300)
    *same, hot = run(prepare(llama), *(Generate(PROMPT, 8, rule=rule) for rule in rules))
    assert all(each.tokens == same[0].tokens for each in same) and hot.tokens != same[0].tokens


def test_a_continued_text_draws_as_if_it_had_not_stopped(llama):
    model, request = prepare(llama), Generate(PROMPT, 10, rule=Rule(penalty=1.4, temperature=1.0), seed=-(2**70))
    whole, other = run(model, request, replace(request, seed=2**70))
    (rest,) = run(model, replace(request, prompt=PROMPT + whole.tokens[:4], max_new_tokens=6, written=4))
    assert rest.tokens == whole.tokens[4:] and other.tokens != whole.tokens


def transformers_logprobs(module, ids, **options):
    found = module.generate(torch.tensor([ids]), return_dict_in_generate=True, output_scores=True, **options)
    beams = found.get("beam_indices")
    logprobs = module.compute_transition_scores(found.sequences, found.scores, beams, normalize_logits=True)[0]
    return found.sequences[0, -len(logprobs) :].tolist(), logprobs.tolist()


def test_logprobs_equal_transformers(llama):
    tokens, logprobs = transformers_logprobs(llama, PROMPT, max_new_tokens=8, do_sample=False, eos_token_id=None)
    (found,) = run(prepare(llama), Generate(PROMPT, 8, logprobs=True))
    assert found.tokens == tokens and found.logprobs == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_search_gives_its_best_beams_logprobs(beams):
    module, source = tiny_bart(), [1, 50, 60, 70, 80, 2]
    options = {"max_new_tokens": 7, "min_new_tokens": 6, "num_beams": beams, "repetition_penalty": 1.5}
    forced = {"forced_bos_token_id": 1, "forced_eos_token_id": 2, "no_repeat_ngram_size": 2}
    tokens, logprobs = transformers_logprobs(module, source, **options, **forced)
    rule = Rule(penalty=1.5, convention="transformers", log_probabilities=beams > 1)
    start = module.generation_config.decoder_start_token_id
    request = Generate([start], 7, 6, [2], rule=rule, source=source, beams=beams, logprobs=True)
    searches = (
        Search(each, 2, forced_first=[1], forced_last=[2]) for each in (request, replace(request, logprobs=False))
    )
    found, without = run(prepare(module), *searches)
    assert found.tokens == tokens and found.logprobs == pytest.approx(logprobs, abs=1e-4)
    assert without.logprobs is None


def test_barts_summaries_have_logprobs_when_asked(bart_tokenizer):
    summarizer, options = Summarizer(tiny_bart(), bart_tokenizer), {"max_new_tokens": 5, "attribution": "attention"}
    asked, usual = (summarizer.summarize("One. Two.", logprobs=each, **options) for each in (True, False))
    assert len(asked.logprobs) == len(asked.token_ids) and min(asked.logprobs) < 0 and usual.logprobs is None


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (Generate(PROMPT, 0), "max_new_tokens must be at least 1"),
        (Generate(PROMPT, 2, rule=Rule(temperature=-1)), "temperature must be"),
        (Generate(PROMPT, 2, rule=Rule(temperature=math.nan)), "temperature must be"),
        (Generate(PROMPT, 2, rule=Rule(temperature=1, top_p=1.5)), "top_p must be from 0 to 1"),
        (Search(Generate(PROMPT, 2, rule=Rule(temperature=1), beams=2)), "sampling needs a decoder-only model"),
    ],
)
def test_what_cannot_run_is_refused(llama, asked, cause):
    with pytest.raises(FaithsumError, match=cause):
        run(prepare(llama), asked)
