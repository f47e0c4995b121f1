"""The scheduler with no model: a token is a checksum of what its row can see in the pool."""

import random
import zlib
from dataclasses import replace

import pytest
import torch

from faithsum_fast.engine.batch import StepOutput
from faithsum_fast.engine.config import EngineConfig, Quota
from faithsum_fast.engine.requests import Generate, Search
from faithsum_fast.engine.scheduler import LEAST_BACKGROUND_TOKENS, YIELDING_TOKENS, Scheduler
from faithsum_fast.engine.states import GenerateState, SearchState
from faithsum_fast.models.base import ModelConfig
from faithsum_fast.ops.attention_plan import slots_of

CONFIG = ModelConfig(1, 1, 1, 1, 1, 1, vocabulary=3, context=1000, tied_embeddings=False, long_rope=False)


def next_token(*contexts):
    return zlib.crc32(repr(contexts).encode()) % 3


def expected(request):
    written, prompts = [], [each for each in (request.prompt, request.negative) if each]
    for _ in range(request.max_new_tokens):
        written.append(next_token(*(prompt + written for prompt in prompts)))
    return written


def run(batch, pool):
    tokens, _, slots = batch.inputs().tolist()
    pool.update(zip(slots, tokens, strict=True))
    if batch.inside is None:
        return StepOutput()
    seen = [
        [pool[slot] for slot in slots_of(spans)[: position + 1 + query]]
        for position, queries, spans, *_ in batch.decoding.readers.listed()
        for query in range(queries)
    ]
    return StepOutput(
        torch.tensor([next_token(*(seen[row] for row in pair if row >= 0)) for pair in batch.inside.pairs])
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_arrivals_removals_and_evictions(seed):
    rng, pool, live, checked = random.Random(seed), {}, [], 0
    config = EngineConfig(8, rng.choice([2, 9, 50]), 8, rng.choice([0, 50]), kept_slots=rng.choice([0, 40, 300]))
    scheduler, quota = Scheduler(config), Quota(8, rng.choice([90, 400]))
    quotas = [quota, replace(quota, salt="other"), replace(quota, background=True)]
    texts = [rng.choices(range(3), k=30) for _ in range(3)]
    for turn in range(1000):
        action = rng.random()
        if action < 0.2 and turn < 200:
            prompt, negative = (rng.choice(texts)[: rng.randint(1, 30)] for _ in range(2))
            request = Generate(prompt, rng.randint(1, 9), negative=rng.choice([None, negative]), pin_prompt=turn % 2)
            live.append(GenerateState(request, turn, rng.choice(quotas), CONFIG))
            scheduler.add(live[-1])
        elif action < 0.27 and live:
            scheduler.remove(cancelled := live.pop(rng.randrange(min(3, len(live)))))
            scheduler.forget(cancelled.owner)
        elif action < 0.3:
            scheduler.cache.evict()
        scheduler.admit()
        scheduler.admit(background=True)
        scheduler.pace(rng.uniform(0.01, 2))
        if batch := scheduler.schedule():
            scheduler.record(run(batch, pool))
        for state in scheduler.take_finished():
            assert state.result.tokens == expected(state.request)
            live.remove(state)
            scheduler.forget(state.owner)
            checked += 1
        if turn > 200 and not live:
            break
    assert checked > 5 and not live and max(pool) < quota.cache_tokens
    assert scheduler.cache.held == scheduler.decoding.state.sequences == 0


@pytest.mark.parametrize("tokens_a_second, room", [(10, LEAST_BACKGROUND_TOKENS), (128, 128), (10_000, 200)])
def test_background_work_gives_way_and_alone_takes_steps_of_a_second(tokens_a_second, room):
    scheduler, pool, prefills = Scheduler(EngineConfig(8, 200, 8)), {}, []
    long = GenerateState(Generate([1] * 900, 1), "long", Quota(8, 2000, background=True), CONFIG)
    short = GenerateState(Generate([2] * 191, 3), "short", Quota(8, 2000), CONFIG)
    for arriving in (long, None, short, None, None, None):
        if arriving:
            scheduler.add(arriving)
        scheduler.admit()
        scheduler.admit(background=True)
        batch = scheduler.schedule()
        prefills.append([len(chunk.tokens) for chunk in batch.prefill])
        scheduler.record(run(batch, pool))
        scheduler.pace(batch.inputs().shape[1] / tokens_a_second)
    assert prefills == [[LEAST_BACKGROUND_TOKENS], [room], [190, 9], [YIELDING_TOKENS], [YIELDING_TOKENS], [room]]
    assert short.result.tokens == expected(short.request)


@pytest.mark.parametrize("size", range(5))
def test_the_ngram_ban(size):
    rng = random.Random(size)
    for length in range(1, 30):
        tokens, scheduler = rng.choices(range(3), k=length), Scheduler(EngineConfig(1, 64, 8))
        scheduler.add(SearchState(Search(Generate(tokens, 2), size), 0, Quota(1, 100), CONFIG))
        scheduler.admit()
        seen = {tuple(tokens[start : start + size]) for start in range(length - size + 1)}
        repeats = {token for token in range(3) if size and tuple([*tokens, token][-size:]) in seen}
        assert set(scheduler.schedule().outside.banned[:, 1].tolist()) == repeats
