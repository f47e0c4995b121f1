import gc
import random
import weakref
from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from functools import cache

import pytest
import torch

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.attribution.attention import head_weights
from faithsum_fast.calls.shared import engine_for
from faithsum_fast.engine.config import Quota
from faithsum_fast.engine.requests import Call, Fork, Generate, Rule, Score, Search, single
from faithsum_fast.kvcache.budget import parse_size
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.reference.methods import Reference
from tests.support import DOCUMENTS, new_engine, opening, prepare, recorded_steps, run_on, tiny_bart

LENGTHS = {"max_new_tokens": 6, "min_new_tokens": 6}
COUNTED = LENGTHS | {"speculate": False, "style": "brief"}  # guesses would add to the tokens in a step


def test_attribution_cd_prefills_the_document_once(llama, tokenizer):
    document, reference = opening(2, 9), Reference(llama, tokenizer)
    with recorded_steps() as steps:
        result = Summarizer(llama, tokenizer).summarize(document, "attribution-cd", show_prompts=True, **COUNTED)
    draft, guided = (tokenizer(result.prompts[name]).input_ids for name in ("draft", "positive"))
    shared = reference.sentence_tokens(document)[-1][-1] + 1
    assert draft[:shared] == guided[:shared]
    # The draft's prompt, what the guided prompt adds, the contrast's last prompt token, and 5 more for each stream.
    assert sum(len(step.tokens) for step in steps) == len(draft) + (len(guided) - shared) + 1 + 3 * 5


def test_all_streams_share_one_forward_pass_a_step(llama, tokenizer):
    with recorded_steps() as steps:
        list(
            Summarizer(llama, tokenizer).summarize(["One. Two.", "Three. Four.", "Five."], "attribution-cd", **COUNTED)
        )
    assert [step.reads for step in steps] == [3] * 6 + [6] * 6


def test_ablations_encode_common_prefixes_once(llama, tokenizer):
    model, rng = prepare(llama), random.Random(0)
    parts = [[10 * n + 3] * 9 for n in range(8)]
    prompts = sorted({(*(token for part in parts if rng.random() < 0.5 for token in part), 1, 2) for _ in range(40)})

    def recipe():
        yield [Score(prompt, [7]) for prompt in prompts]

    with recorded_steps() as steps:
        run_on(new_engine(model, batch_size=1, step_tokens=16, logit_rows=8, kept_slots=0), [recipe()])
    prefixes = {prompt[:length] for prompt in prompts for length in range(1, len(prompt))}
    assert sum(len(step.tokens) for step in steps) == len(prefixes) + len(prompts)


@pytest.mark.parametrize("new_tokens", [1, 4])
@pytest.mark.parametrize(("step_tokens", "slots"), [(1056, 10**6), (160, 10**6), (160, 500)])
def test_requests_that_arrive_together_prefill_their_prefix_once(llama, new_tokens, step_tokens, slots):
    """Also if the cache has no room for a second copy, and keeps nothing that no request holds."""
    prefix = random.Random(0).choices(range(3, 600), k=300)
    requests = [Generate([*prefix, 10 + index, 7], new_tokens) for index in range(10)]
    engine = new_engine(prepare(llama), step_tokens=step_tokens, kept_slots=0, overhead_rows=0)
    with recorded_steps() as steps:
        run_on(engine, [single(Fork(list(map(single, requests))))], slots)
    assert sum(len(step.tokens) for step in steps) == len(prefix) + 10 * (1 + new_tokens)
    assert max(step.reads for step in steps) == 10


@pytest.mark.parametrize("kind", ["generate", "score", "search"])
def test_equal_head_weights_are_one_set(llama, kind):
    model = prepare(tiny_bart() if kind == "search" else llama)

    def request(index):
        prompt, pooling = [5, 6, 7 + index], Pooling([(0, 1), (1, 3)], head_weights(model.config, "all"))
        if kind == "search":
            return Search(Generate([2], 3, pooling=pooling, source=prompt, beams=2))
        return Generate(prompt, 2 + index % 3, pooling=pooling) if kind == "generate" else Score(prompt, [8], pooling)

    with recorded_steps() as steps:
        run_on(new_engine(model, batch_size=4), map(single, map(request, range(12))))
    plans = [step.cross.plan if step.cross else step.decode_plan for step in steps]
    assert {plan.host_head_weights.shape[1] for plan in plans} == {1} and max(plan.rows for plan in plans) >= 4


def test_results_are_lazy_and_in_order(llama, tokenizer):
    taken = []

    def documents():
        for index in range(1000):
            taken.append(index)
            yield {"id": f"d{index}", "document": DOCUMENTS[index % 4]}

    results = Summarizer(llama, tokenizer).summarize(documents(), batch_size=2, **LENGTHS)
    assert not taken
    assert [next(results).id for _ in range(5)] == ["d0", "d1", "d2", "d3", "d4"]
    assert len(taken) <= 8


def random_recipe(seed):
    rng = random.Random(seed)
    # Few kinds of token, so that prompts of different recipes share prefixes too.
    prompt = [rng.choice([5, 6]) for _ in range(rng.randint(1, 6))] + rng.choices(
        range(3, 600), k=rng.choice([0, 9, 80])
    )
    (draft,) = yield [Generate(prompt, rng.randint(1, 6), end_tokens=range(100), pin_prompt=rng.random() < 0.7)]
    longer = prompt[: rng.randint(0, len(prompt))] + draft.tokens
    contrasted = Generate(longer, rng.randint(1, 6), negative=prompt, rule=Rule(alpha=1.0, penalty=1.3))
    masked = Score(
        prompt, rng.choices(range(600), k=rng.randint(1, 12)), masked_ranges=[(1, 4)], masked_from=len(prompt) // 2
    )
    final, log_odds = yield [contrasted, masked]
    return draft.tokens, final.tokens, log_odds


def random_engine(model, rng):
    choices = {"batch_size": [1, 3, 10], "step_tokens": [1, 7, 64], "logit_rows": [1, 5], "overhead_rows": [0, 4, 100]}
    choices |= {"recorded_rows": [0, 96], "overlap": [False, True], "kept_slots": [0, 90, 400]}
    return new_engine(model, **{name: rng.choice(values) for name, values in choices.items()})


@cache
def run_alone(model, seed):
    return run_on(new_engine(model, overhead_rows=0), [random_recipe(seed)])[0]


def assert_no_leak(engine):
    cache = engine.scheduler.cache
    assert cache.held == 0 == engine.scheduler.decoding.state.sequences and cache.slots.top <= engine.config.kept_slots
    cache.evict()
    assert cache.slots.used == cache.slots.top == 0


@pytest.mark.parametrize("seed", range(24))
def test_any_schedule_gives_the_results_of_running_alone(llama, seed):
    model, rng = prepare(llama), random.Random(seed)
    seeds = rng.choices(range(30), k=10)  # some twice
    engine, slots = random_engine(model, rng), rng.choice([200, 420, 5000])
    with recorded_steps() as steps:
        results = run_on(engine, map(random_recipe, seeds), slots)
    assert_no_leak(engine)
    assert all(step.slots.end <= slots and len(step.tokens) - step.reads <= engine.config.step_tokens for step in steps)
    for each, (draft, final, log_odds) in zip(seeds, results, strict=True):
        alone = run_alone(model, each)
        assert (draft, final) == alone[:2]
        torch.testing.assert_close(log_odds, alone[2], rtol=0, atol=1e-4)


def forking_recipe(seeds, depth):
    (inner,) = yield [Fork([forking_recipe(seeds, depth - 1) if depth else random_recipe(seed) for seed in seeds])]
    return [tokens for each in inner for tokens in (each if depth else each[:2])]


@pytest.mark.parametrize("seed", range(16))
def test_forks_and_running_out_of_memory_change_no_result(llama, seed, caplog):
    model, rng = prepare(llama), random.Random(seed)
    work = [(rng.choices(range(30), k=rng.randint(1, 3)), rng.randint(0, 1)) for _ in range(4)]
    engine = new_engine(model, batch_size=rng.choice([1, 2, 8]), overlap=seed % 2)
    failures = set(rng.sample(range(12), 3))
    steps = iter(range(10**6))

    def fail_sometimes(_):
        if next(steps) in failures:
            raise torch.OutOfMemoryError

    engine.before_step = fail_sometimes
    for (seeds, depth), found in zip(work, run_on(engine, [forking_recipe(*each) for each in work]), strict=True):
        alone = [tokens for each in seeds for tokens in run_alone(model, each)[:2]]
        assert found == alone * len(seeds) ** depth
    assert len(caplog.messages) == 3 and "ran out of memory" in caplog.text
    assert_no_leak(engine)


@pytest.mark.parametrize("seed", range(16))
def test_survivors_of_random_cancelling_and_evicting_equal_their_runs_alone(llama, seed):
    model, rng = prepare(llama), random.Random(seed)
    engine, submitted = random_engine(model, rng), []
    quotas = [Quota(rng.choice([1, 4]), slots, speculate=rng.random() < 0.5) for slots in (260, 5000)]
    for _ in range(150):
        action, unfinished = rng.random(), [handle for handle, _ in submitted if not handle.done()]
        if action < 0.15:
            seeds = rng.choices(range(12), k=rng.randint(1, 2))  # so few that most prompts are shared
            submitted.append((engine.submit(forking_recipe(seeds, 0), rng.choice(quotas)), seeds))
        elif action < 0.22 and unfinished:
            engine.cancel(rng.choice(unfinished[:3]))
        elif action < 0.26:
            engine.clear_cache()
        else:
            engine.step()
    while engine.step():
        pass
    survivors = [(handle.result(0), seeds) for handle, seeds in submitted if not handle.cancelled()]
    assert 0 < len(survivors) < len(submitted)
    for found, seeds in survivors:
        assert found == [tokens for each in seeds for tokens in run_alone(model, each)[:2]]
    assert_no_leak(engine)


def test_the_batch_grows_back_after_running_out_of_memory(llama):
    engine, rows = new_engine(prepare(llama), batch_size=8, overhead_rows=0), []

    def fail_once(batch):
        rows.append(batch.decoding.readers.rows)
        if len(rows) == 2:
            raise torch.OutOfMemoryError

    engine.before_step = fail_once
    run_on(engine, [single(Generate([5, 6 + index], 3)) for index in range(40)])
    assert rows[:3] == [8, 8, 4] and max(rows[3:]) == 8


def test_a_failing_recipe_or_call_costs_only_itself(llama):
    def check(items):
        return [1 / item for item in items]

    def recipe(number):
        (written,) = yield [Generate([5, 6], 2)]
        (inverse,) = yield [Call(check, [number])]
        return [written.tokens, inverse][number]

    engine = new_engine(prepare(llama))
    quota = engine.quota()
    good, in_call, in_recipe = (engine.submit(recipe(number), quota) for number in (1, 0, 2))
    while engine.step():
        pass
    assert good.result(0) == [1]
    assert isinstance(in_call.exception(0), ZeroDivisionError) and isinstance(in_recipe.exception(0), IndexError)
    assert_no_leak(engine)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("step", [0, 2])
def test_the_engine_outlives_a_step_that_is_cut_short(llama, error, step):
    """The step's prompts are marked as computed by then, and are not."""
    model = prepare(llama)
    engine, steps = new_engine(model, step_tokens=16), iter(range(10**6))

    def fail(_):
        if next(steps) == step:
            raise error

    engine.before_step = fail
    with pytest.raises(error):
        run_on(engine, map(random_recipe, range(6)))
    found = run_on(engine, map(random_recipe, range(6)))
    assert [each[:2] for each in found] == [run_alone(model, seed)[:2] for seed in range(6)]
    assert_no_leak(engine)


def budget_for(engine, tokens):
    """The least `memory` that caches this many tokens."""
    least = 2**22
    return least + bisect_left(
        range(least, 2**28), tokens, key=lambda size: engine.quota(None, size, True, 6).cache_tokens
    )


def test_a_tight_budget_changes_nothing_but_refuses_what_cannot_fit(llama, tokenizer):
    summarizer, documents = Summarizer(llama, tokenizer), [*DOCUMENTS, opening(4, 22), *DOCUMENTS]
    free = list(summarizer.summarize(documents, **LENGTHS))
    with recorded_steps() as steps:
        tight = list(summarizer.summarize(documents, memory=budget_for(engine_for(llama), 900), **LENGTHS))
    assert "raise `memory`" in tight.pop(4).error and free.pop(4).error is None
    assert [result.token_ids for result in tight] == [result.token_ids for result in free]
    assert max(step.slots.end for step in steps) <= 901 and engine_for(llama).runner.pool.resident_slots <= 901
    with pytest.raises(FaithsumError, match="no room for the cache"):
        summarizer.summarize("Text.", memory="1MiB")


def test_the_context_is_used_to_its_last_token(llama):
    model = prepare(llama)
    request = Generate([5] * (model.config.context - 2), 2)

    def recipe(request):
        return (yield [request])[0].tokens

    assert len(run_on(new_engine(model), [recipe(request)])[0]) == 2
    with pytest.raises(FaithsumError, match="2,046 tokens and 3 more exceed the model's context of 2,048"):
        run_on(new_engine(model), [recipe(replace(request, max_new_tokens=3))])


def test_a_run_that_ends_on_an_error_frees_its_cache_at_once(llama):
    def recipe():
        with suppress(FaithsumError):
            yield [Generate([5] * 5000, 2)]

    gc.disable()
    try:
        engine = new_engine(prepare(llama))
        assert run_on(engine, [recipe()]) == [None]
        engine = weakref.ref(engine)
        assert engine() is None
    finally:
        gc.enable()


def test_sizes():
    assert [parse_size(size) for size in ("20GiB", "1.5 GB", "512m", 1000)] == [20 * 2**30, 1.5e9, 2**29, 1000]
    with pytest.raises(FaithsumError, match="such as 20GiB"):
        parse_size("lots")
