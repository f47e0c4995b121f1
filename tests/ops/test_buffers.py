import random

import torch

from faithsum_fast.ops.buffers import LEAST_POOLED_BYTES, BufferPool, output_like

LIKE = torch.empty(0, dtype=torch.bfloat16)


def test_memory_is_used_again_only_after_its_last_view():
    with BufferPool().in_use():
        first = output_like(LIKE, (300, 1000))
        address, view = first.data_ptr(), first[5:, :7]
        del first
        second = output_like(LIKE, (300, 1000))
        assert second.data_ptr() != address
        del view
        third = output_like(LIKE, (149, 1000), torch.float32)
        assert (third.data_ptr(), third.shape, third.dtype) == (address, (149, 1000), torch.float32)


def test_live_outputs_never_overlap():
    chance, live = random.Random(0), {}
    with BufferPool().in_use():
        for number in range(200):
            live[number] = output_like(LIKE, (chance.randrange(1, 4 * LEAST_POOLED_BYTES),)).fill_(number)
            if len(live) > 5:
                ended = chance.choice(list(live))
                assert (live.pop(ended) == ended).all()
