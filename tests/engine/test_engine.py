import gc
import random
import weakref
from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.engine.cache import PrefixCache
from faithsum_fast.engine.limits import Limits
from faithsum_fast.engine.loop import Run
from faithsum_fast.engine.requests import Fork, Generate, Rule, Score
from faithsum_fast.kvcache.budget import parse_size
from faithsum_fast.models.prepare import prepare
from faithsum_fast.ops.attention_plan import slots_of
from faithsum_fast.reference.methods import Reference
from tests.support import DOCUMENTS, opening, recorded_steps

LENGTHS = {"max_new_tokens": 6, "min_new_tokens": 6}
COUNTED = LENGTHS | {"speculate": False}  # guesses would add to the tokens in a step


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
        list(Run(model, [recipe()], Limits(1, 16, 8, 10_000)))
    prefixes = {prompt[:length] for prompt in prompts for length in range(1, len(prompt))}
    assert sum(len(step.tokens) for step in steps) == len(prefixes) + len(prompts)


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


@pytest.mark.parametrize("seed", range(24))
def test_any_schedule_gives_the_results_of_running_alone(llama, seed):
    model, rng = prepare(llama), random.Random(seed)
    seeds = rng.choices(range(30), k=10)  # some twice
    limits = Limits(rng.choice([1, 3, 10]), rng.choice([1, 7, 64]), rng.choice([1, 5]), rng.choice([200, 420, 5000]))
    limits = replace(limits, overhead_rows=rng.choice([0, 4, 100]), recorded_rows=rng.choice([0, 96]), overlap=seed % 2)
    run = Run(model, map(random_recipe, seeds), limits)
    with recorded_steps() as steps:
        results = list(run)
    assert run.cache.free.count == limits.cache_tokens
    assert all(
        step.slots.end <= limits.cache_tokens and len(step.tokens) - step.reads <= limits.step_tokens for step in steps
    )
    for each, (draft, final, log_odds) in zip(seeds, results, strict=True):
        (alone,) = Run(model, [random_recipe(each)], Limits.of(model, speculate=False))
        assert (draft, final) == alone[:2]
        torch.testing.assert_close(log_odds, alone[2], rtol=0, atol=1e-4)


def forking_recipe(seeds, depth):
    (inner,) = yield [Fork([forking_recipe(seeds, depth - 1) if depth else random_recipe(seed) for seed in seeds])]
    return [tokens for each in inner for tokens in (each if depth else each[:2])]


@pytest.mark.parametrize("seed", range(16))
def test_forks_and_running_out_of_memory_change_no_result(llama, seed, caplog):
    model, rng = prepare(llama), random.Random(seed)
    work = [(rng.choices(range(30), k=rng.randint(1, 3)), rng.randint(0, 1)) for _ in range(4)]
    limits = replace(Limits.of(model), batch_size=rng.choice([1, 2, 8]), overlap=seed % 2)
    run, failures = Run(model, (forking_recipe(*each) for each in work), limits), set(rng.sample(range(12), 3))
    steps = iter(range(10**6))

    def fail_sometimes(_):
        if next(steps) in failures:
            raise torch.OutOfMemoryError

    run.before_step = fail_sometimes
    for (seeds, depth), found in zip(work, list(run), strict=True):
        alone = [tokens for each in Run(model, map(random_recipe, seeds), Limits.of(model)) for tokens in each[:2]]
        assert found == alone * len(seeds) ** depth
    assert len(caplog.messages) == 3 and "ran out of memory" in caplog.text
    assert run.cache.free.count == limits.cache_tokens


@pytest.mark.parametrize("seed", range(20))
def test_cache_never_gives_one_slot_two_meanings(seed):
    rng, cache, live, written = random.Random(seed), PrefixCache(60), [], {}
    for turn in range(200):
        if live and rng.random() < 0.45:
            cache.release(live.pop(rng.randrange(len(live)))[0])
        else:
            tokens, private, origin = rng.choices([1, 2], k=rng.randint(0, 9)), rng.randint(1, 4), rng.choice([0, 0, 3])
            meanings = [(origin, *tokens[: n + 1]) for n in range(len(tokens))] + [
                f"{turn}.{n}" for n in range(private)
            ]
            cached = {meaning for _, held in live for meaning in held}
            lease = cache.lease(tokens, private, origin)
            assert (lease is None) == (len(cached | set(meanings)) > 60)
            if lease is not None:
                assert lease.reused == len(cached & set(meanings)) and lease.spans[0].position == origin
                written.update(list(zip(slots_of(lease.spans), meanings, strict=True))[lease.reused :])
                live.append((lease, meanings))
        assert cache.free.count == 60 - len({meaning for _, held in live for meaning in held})
        for lease, meanings in live:
            assert [written[slot] for slot in slots_of(lease.spans)] == meanings
            assert slots_of(lease.spans).max() < cache.free.top


def budget_for(model, tokens):
    """The least `memory` that caches this many tokens."""
    least = 2**22
    return least + bisect_left(
        range(least, 2**28), tokens, key=lambda size: Limits.of(model, None, size, True, 6).cache_tokens
    )


def test_a_tight_budget_changes_nothing_but_refuses_what_cannot_fit(llama, tokenizer):
    summarizer, documents = Summarizer(llama, tokenizer), [*DOCUMENTS, opening(4, 22), *DOCUMENTS]
    free = list(summarizer.summarize(documents, **LENGTHS))
    with recorded_steps() as steps:
        tight = list(summarizer.summarize(documents, memory=budget_for(prepare(llama), 900), **LENGTHS))
    assert "raise `memory`" in tight.pop(4).error and free.pop(4).error is None
    assert [result.token_ids for result in tight] == [result.token_ids for result in free]
    assert max(step.slots.end for step in steps) <= 901
    with pytest.raises(FaithsumError, match="no room for the cache"):
        summarizer.summarize("Text.", memory="1MiB")


def test_the_context_is_used_to_its_last_token(llama):
    model = prepare(llama)
    request = Generate([5] * (model.config.context - 2), 2)

    def recipe(request):
        return (yield [request])[0].tokens

    assert len(next(iter(Run(model, [recipe(request)], Limits.of(model))))) == 2
    with pytest.raises(FaithsumError, match="2,046 tokens and 3 more exceed the model's context of 2,048"):
        list(Run(model, [recipe(replace(request, max_new_tokens=3))], Limits.of(model)))


def test_a_run_that_ends_on_an_error_frees_its_cache_at_once(llama):
    def recipe():
        with suppress(FaithsumError):
            yield [Generate([5] * 5000, 2)]

    gc.disable()
    try:
        run = Run(prepare(llama), [recipe()], Limits.of(prepare(llama)))
        assert list(run) == [None]
        run = weakref.ref(run)
        assert run() is None
    finally:
        gc.enable()


def test_sizes():
    assert [parse_size(size) for size in ("20GiB", "1.5 GB", "512m", 1000)] == [20 * 2**30, 1.5e9, 2**29, 1000]
    with pytest.raises(FaithsumError, match="such as 20GiB"):
        parse_size("lots")
