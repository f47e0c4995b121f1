import random

import pytest

from faithsum_fast.kvcache.radix import RadixCache
from faithsum_fast.ops.attention_plan import slots_of


@pytest.mark.parametrize("seed", range(30))
def test_a_slot_never_has_two_meanings(seed):
    rng, live, written = random.Random(seed), [], {}
    cache = RadixCache(kept_slots=rng.choice([0, 25, 60]))
    for turn in range(300):
        action = rng.random()
        if live and action < 0.35:
            cache.release(live.pop(rng.randrange(len(live)))[0])
        elif live and action < 0.55:
            lease, meanings, _ = rng.choice(live)
            count = rng.randint(lease.computed, len(meanings))
            written.update(list(zip(slots_of(lease.spans), meanings, strict=True))[lease.computed : count])
            lease.mark_computed(count)
        elif action < 0.58:
            cache.evict(rng.choice([0, 10]))
        else:
            tokens, private, origin = rng.choices([1, 2], k=rng.randint(0, 9)), rng.randint(1, 4), rng.choice([0, 0, 3])
            meanings = [(origin, *tokens[: n + 1]) for n in range(len(tokens))] + [
                (turn, -n - 1) for n in range(private)
            ]
            held = {meaning for _, own, _ in live for meaning in own}
            lease = cache.lease(tokens, private, origin, 60)
            assert (lease is None) == (len(held | set(meanings)) > 60)
            if lease is not None:
                assert lease.spans[0].position == origin
                live.append((lease, meanings, list(slots_of(lease.spans))))
        places = {pair for _, meanings, slots in live for pair in zip(slots, meanings, strict=True)}
        assert len(places) == len({slot for slot, _ in places}) == len({each for _, each in places}) == cache.held
        assert cache.slots.top <= max([cache.kept_slots, *(slot + 1 for slot, _ in places)])
        for lease, meanings, slots in live:
            assert [written[slot] for slot in slots[: lease.computed]] == meanings[: lease.computed]
    for lease, *_ in live:
        cache.release(lease)
    cache.evict()
    assert cache.slots.used == cache.slots.top == 0


def test_the_least_recently_used_prefix_goes_first():
    cache = RadixCache(kept_slots=25)

    def use(token, length=10):
        lease = cache.lease([token] * length, 1, 0, 1000)
        found = lease.computed
        lease.mark_computed(length)
        cache.release(lease)
        return found

    assert [use(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 10, 0, 10, 0]
    assert [use(4, 40), use(4, 40), use(1)] == [0, 25, 0]  # of a text past the limit, the beginning stays


def test_salts_share_nothing_and_leave_nothing_behind():
    cache = RadixCache(kept_slots=8)
    for salt, computed in [("a", 0), ("a", 4), (None, 0), ("a", 4), *((str(number), 0) for number in range(50))]:
        lease = cache.lease([1, 2, 3, 4], 0, 0, 8, salt)
        assert lease.computed == computed
        lease.mark_computed(4)
        cache.release(lease)
    assert len(cache._roots) <= 3
