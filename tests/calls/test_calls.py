"""One engine under many calls: threads, asyncio, slow inputs, abandoned iterators, copies and closing."""

import asyncio
import copy
import gc
import multiprocessing
import pickle
import sqlite3
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import psutil
import pytest
import torch

from faithsum_fast import FaithsumError, Summarizer, generate
from faithsum_fast.calls.shared import engine_for
from tests.support import DOCUMENTS, opening, recorded_steps, tiny_bart, tiny_model

SHORT = {"max_new_tokens": 6, "min_new_tokens": 6, "speculate": False}
PATIENCE = 60  # seconds, so that a deadlock fails and does not hang


@pytest.fixture
def summarizer(llama, tokenizer):
    return Summarizer(llama, tokenizer)


@pytest.fixture(scope="module")
def expected(llama, tokenizer):
    return tokens_of(Summarizer(llama, tokenizer).summarize(DOCUMENTS, **SHORT))


def tokens_of(results):
    return [result.token_ids for result in results]


def hold_until(engine, count):
    """Keeps the first step back until so many more recipes have been submitted, however slow the machine is."""

    def hold(_):
        engine.before_step = None
        engine._wait_for(lambda: len(engine._posted) + len(engine._recipes.live) >= count, PATIENCE)

    engine.before_step = hold


def test_a_second_call_finds_the_document_until_the_cache_is_cleared(summarizer):
    def computed():
        with recorded_steps() as steps:
            result = summarizer.summarize(DOCUMENTS[1], "plain", **SHORT)
        return sum(len(step.tokens) for step in steps), result.token_ids, result.citations

    first, second = computed(), computed()
    assert first[0] > 200 and second == (6, *first[1:])
    summarizer.clear_cache()
    assert computed() == first


def test_changed_weights_empty_the_cache(tokenizer):
    model = tiny_model("llama")
    summarizer = Summarizer(model, tokenizer)
    before = summarizer.summarize(DOCUMENTS[0], **SHORT)
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(-2)
    after, fresh = (each.summarize(DOCUMENTS[0], **SHORT) for each in (summarizer, copy.deepcopy(summarizer)))
    assert after.scores == fresh.scores != before.scores


def test_threads_join_one_batch(summarizer, llama, expected, two_threads):
    hold_until(engine_for(llama), 4)
    with recorded_steps() as steps, ThreadPoolExecutor(4) as pool:
        assert tokens_of(pool.map(lambda text: summarizer.summarize(text, **SHORT), DOCUMENTS)) == expected
    assert max(step.reads for step in steps) == 8


def test_asyncio_tasks_join_one_batch_and_can_be_cancelled(summarizer, llama, expected):
    async def main():
        endless = asyncio.create_task(summarizer.summarize_async("Text.", min_new_tokens=1900, max_new_tokens=1900))
        results = await asyncio.gather(*(summarizer.summarize_async(text, **SHORT) for text in DOCUMENTS))
        endless.cancel()
        with pytest.raises(asyncio.CancelledError):
            await endless
        with pytest.raises(FaithsumError, match="the document is empty"):
            await summarizer.summarize_async("")
        return results, await summarizer.cite_async(DOCUMENTS[0], "A claim.")

    hold_until(engine := engine_for(llama), 5)
    with recorded_steps() as steps:
        results, cited = asyncio.run(main())
    assert tokens_of(results) == expected and max(step.reads for step in steps) >= 9 and len(steps) < 1900
    assert cited.citations == summarizer.cite(DOCUMENTS[0], "A claim.").citations
    assert engine.scheduler.cache.held == 0


def test_an_input_that_waits_for_each_result(summarizer, expected):
    seen, found = Queue(), []

    def documents():
        for text in DOCUMENTS:
            yield text
            seen.get(timeout=PATIENCE)

    for result in summarizer.summarize(documents(), **SHORT):
        found.append(result)
        seen.put(result)
    assert tokens_of(found) == expected


@pytest.mark.parametrize("input_thread", [True, False])
def test_an_input_that_raises_loses_no_earlier_result(summarizer, expected, input_thread):
    threads, found = [], []

    def documents():
        yield from DOCUMENTS
        threads.append(threading.current_thread())
        raise ConnectionError

    with pytest.raises(ConnectionError):
        found.extend(summarizer.summarize(documents(), input_thread=input_thread, **SHORT))
    assert tokens_of(found) == expected and (threads != [threading.current_thread()]) == input_thread


def test_an_input_may_fill_one_row_again_and_again(summarizer, expected):
    def rows():
        row = {}
        for row["id"], row["document"] in enumerate(DOCUMENTS):
            yield row

    results = list(summarizer.summarize(rows(), **SHORT))
    assert tokens_of(results) == expected and [result.id for result in results] == [0, 1, 2, 3]


def test_a_large_batch_does_not_shut_out_another_call(summarizer):
    taken = []
    many = summarizer.summarize((taken.append(0) or "Text." for _ in range(400)), "plain", batch_size=40, **SHORT)
    next(many)
    with ThreadPoolExecutor(1) as pool:
        single = pool.submit(summarizer.summarize, "Other.", "plain", **SHORT)
        hold_until(summarizer._engine()[0], 41)
        while not single.done():
            next(many)
    assert len(taken) < 300


def test_one_calls_fault_in_a_step_spares_the_others(bart_tokenizer):
    summarizer, options = Summarizer(tiny_bart(), bart_tokenizer), {"num_beams": 2, "max_new_tokens": 8}
    others = summarizer.summarize(DOCUMENTS * 2, batch_size=2, **options)
    first = next(others)
    with pytest.raises(FaithsumError, match="OverflowError"):
        summarizer.summarize(DOCUMENTS[0], length_penalty=2000.0, **options)
    assert tokens_of([first, *others]) == tokens_of(summarizer.summarize(DOCUMENTS, **options)) * 2


def test_closing_inside_a_step_as_a_signal_handler_does(model_folder):
    summarizer = Summarizer.from_pretrained(model_folder)
    summarizer._engine()[0].before_step = lambda _: summarizer.close()
    with pytest.raises(FaithsumError, match="was closed"):
        summarizer.summarize(DOCUMENTS[0])


def test_rows_from_sqlite_stay_in_their_thread(summarizer, expected):
    database = sqlite3.connect(":memory:")
    database.execute("create table texts (body)")
    database.executemany("insert into texts values (?)", [(text,) for text in DOCUMENTS])

    def rows():
        for (body,) in database.execute("select body from texts"):
            yield body

    def fetch(number):
        return database.execute("select body from texts where rowid = ?", [number + 1]).fetchone()[0]

    for source in (
        rows(),
        map(fetch, range(4)),
        (body for (body,) in database.execute("select body from texts")),
        map(str, rows()),
    ):
        assert tokens_of(summarizer.summarize(source, **SHORT)) == expected


def test_an_abandoned_iterator_frees_its_slots_and_spares_others(summarizer, llama, expected):
    cache, texts = engine_for(llama).scheduler.cache, [DOCUMENTS[2], *[opening(4, 20)] * 6]
    abandoned, other = summarizer.summarize(texts, batch_size=2, **SHORT), summarizer.summarize(DOCUMENTS, **SHORT)
    next(abandoned)
    assert cache.held > 0
    del abandoned
    assert cache.held == 0
    abandoned = summarizer.summarize(texts, **SHORT)
    next(abandoned)
    first = next(other)
    del abandoned
    assert tokens_of([first, *other]) == expected and cache.held == 0


def test_generate_runs_the_users_code_in_their_thread_and_outside_the_step(summarizer, llama, expected):
    ids, threads = torch.tensor([[5, 6, 7]]), set()
    plain = generate(llama, ids, max_new_tokens=4)

    def processor(_, scores):
        threads.add(threading.current_thread())
        # It blocks until another thread's call on the same model has ended, and then makes one itself.
        assert pool.submit(summarizer.summarize, DOCUMENTS[2], **SHORT).result(PATIENCE).token_ids == expected[2]
        assert torch.equal(generate(llama, ids, max_new_tokens=4), plain)
        return scores

    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(generate(llama, ids, max_new_tokens=4, logits_processor=[processor]), plain)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True}], ids=str)
def test_generate_survives_running_out_of_memory(llama, options, monkeypatch):
    def run():
        torch.manual_seed(0)
        return generate(llama, torch.tensor([[5, 6, 7], [8, 9, 7]]), min_new_tokens=8, max_new_tokens=8, **options)

    def fail_once(_):
        if next(steps) == 4:
            raise torch.OutOfMemoryError

    plain, steps = run(), iter(range(100))
    monkeypatch.setattr(engine_for(llama), "before_step", fail_once)
    assert torch.equal(run(), plain) and next(steps) == 5 + 8


def in_child(summarizer, results):
    results.put(tokens_of(summarizer.summarize(iter(DOCUMENTS), **SHORT)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_copies_and_forks_work_after_use(model_folder, tokenizer, expected, two_threads):
    own = Summarizer(tiny_model("llama"), tokenizer)  # other tests leave hooks on `llama` that cannot be pickled
    for original in (own, Summarizer.from_pretrained(model_folder, "float32", "cpu")):
        unfinished = original.summarize(DOCUMENTS * 2, batch_size=2, **SHORT)
        first = next(unfinished)
        for copied in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
            assert tokens_of(copied.summarize(DOCUMENTS, **SHORT)) == expected
        context = multiprocessing.get_context("fork")
        context.Process(target=in_child, args=(original, results := context.Queue()), daemon=True).start()
        assert results.get(timeout=PATIENCE) == expected
        assert tokens_of([first, *unfinished]) == expected * 2


@pytest.mark.parametrize("own_model", [False, True])
def test_closing_ends_calls_and_gives_the_memory_back(model_folder, llama, tokenizer, own_model):
    with Summarizer(llama, tokenizer) if own_model else Summarizer.from_pretrained(model_folder) as summarizer:
        unfinished = summarizer.summarize(DOCUMENTS, batch_size=1, **SHORT)
        next(unfinished)
        engine = summarizer._engine()[0]
        held = [weakref.ref(each) for each in (engine.model, engine.runner.pool.keys[0])]
        del engine
    assert held[1]() is None
    for call in (lambda: next(unfinished), lambda: summarizer.summarize("Text.")):
        with pytest.raises(FaithsumError, match="was closed"):
            call()
    gc.collect()
    assert held[0]() is None
    summarizer.close()


def test_memory_is_flat_over_a_thousand_calls(model_folder):
    summarizer, sizes = Summarizer.from_pretrained(model_folder, "float32", "cpu"), []
    engine = summarizer._engine()[0]
    for call in range(1000):
        text = f"{call} things happened. {DOCUMENTS[2][:60]}"
        summarizer.summarize(text, "cad", alpha=call / 1000, max_new_tokens=2)
        if call in (599, 999):  # the kept prefixes have reached their limit by the first
            gc.collect()
            sizes.append((sys.getallocatedblocks(), psutil.Process().memory_info().rss))
    assert engine.config.kept_slots * 0.9 < engine.runner.pool.resident_slots <= engine.config.kept_slots
    assert sizes[1][0] - sizes[0][0] < 3000 and sizes[1][1] - sizes[0][1] < 8 * 2**20
