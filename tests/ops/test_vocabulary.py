import math

import pytest
import torch

from faithsum_fast.ops import vocabulary as ops
from faithsum_fast.ops.vocabulary import BANNED, NO_ROW, PENALISED, Pairs, PickRule
from tests.support import assert_close


def pick(device, logits, pairs, rules, marks=None):
    tensors = torch.tensor(logits, device=device), Pairs(pairs, device), torch.tensor(rules, device=device)
    marks = marks and torch.tensor(marks, dtype=torch.uint8, device=device)
    tokens, scores = ops.contrast_and_pick(*tensors, marks, keep_scores=True)
    return tokens.tolist(), scores.tolist()


@pytest.mark.parametrize("size", [5, 9001])
def test_pick_matches_the_twin(device, dtype, size):
    logits = (4 * torch.randn(6, size, device=device)).to(dtype)
    pairs = [(0, NO_ROW), (1, 2), (5, 0), (3, 4), (2, 1), (4, NO_ROW)]
    rules = [
        PickRule(),
        PickRule(1.5, 0.5, 1.2),
        PickRule(0.5, -0.5),
        PickRule(3.0, 2.0, 1.3, normalise=True),
        PickRule(1.0, 1.0, 1.2, normalise=True, log_cutoff=math.log(0.1)),
        PickRule(penalty=0.8),
    ]
    args = logits, Pairs(pairs, device), torch.tensor(rules, device=device)
    marks = torch.randint(0, 4, (6, size), dtype=torch.uint8, device=device)
    tokens, scores = ops.contrast_and_pick(*args, marks, keep_scores=True)
    expected_tokens, expected_scores = ops.contrast_and_pick_twin(*args, marks)
    assert torch.equal(tokens, expected_tokens)
    assert_close(scores, expected_scores, torch.float32)
    assert torch.equal(ops.contrast_and_pick(*args)[0], ops.contrast_and_pick_twin(*args)[0])


def test_ties_go_to_the_first_token(device):
    row = [-1.0] * 9001
    row[8200] = row[4101] = row[37] = 2.0
    assert pick(device, [row], [(0, NO_ROW)], [PickRule()])[0] == [37]


def test_penalty_and_ban(device):
    marks = [[PENALISED, PENALISED, 0, BANNED, 0]]
    found = pick(device, [[3.0, -1.0, 2.0, 9.0, 0.0]], [(0, NO_ROW)], [PickRule(penalty=2.0)], marks)
    assert found == ([2], [[1.5, -2.0, 2.0, -math.inf, 0.0]])


@pytest.mark.parametrize("size", [3, 9001])
def test_divergence_matches_the_twin(device, dtype, size):
    logits = (torch.randn(4, size) * torch.tensor([[1], [3], [5], [60]])).to(device, dtype)
    pairs = Pairs([(0, 1), (1, 1), (2, 3), (3, 0)], device)
    for from_mixture in (False, True):
        expected = ops.divergence_twin(logits, pairs, from_mixture)
        torch.testing.assert_close(ops.divergence(logits, pairs, from_mixture), expected, rtol=2e-5, atol=2e-6)


def test_worked_example_of_cad(device):
    tokens, scores = pick(device, [[2, 1.8, 0], [2, 0.6, 0]], [(0, 1)], [PickRule(1.5, 0.5)])
    assert (tokens, scores[0]) == ([1], pytest.approx([2, 2.4, 0], abs=1e-5))


def test_worked_example_of_dola(device):
    logits, pairs = [[3.0, 2, 1, -1], [3, 2, -9, -1], [3, 0, 1, -1]], Pairs([(0, 1), (0, 2)], device)
    tensor = torch.tensor(logits, device=device)
    assert ops.divergence(tensor, pairs, from_mixture=True).tolist() == pytest.approx([0.190517, 0.055092], abs=1e-5)
    assert ops.divergence(tensor, pairs).tolist() == pytest.approx([0.031839, 0.045114], abs=1e-5)
    _, scores = pick(device, logits, [(0, 1)], [PickRule(1.0, 1.0, normalise=True, log_cutoff=math.log(0.1))])
    assert scores[0] == pytest.approx([-0.093150, -0.093150, 9.906850, -math.inf], abs=1e-5)


def test_a_row_outside_the_logits_is_refused():
    with pytest.raises(ValueError, match="pairs must name rows"):
        ops.divergence(torch.zeros(2, 3), Pairs([(0, 2)], torch.device("cpu")))


@pytest.mark.parametrize("size", [5, 9001])
def test_logits_with_a_nan_or_infinity_give_no_token(device, size):
    logits = torch.zeros(4, size, device=device)
    logits[:, 3], logits[1, -1], logits[2, 0], logits[3, 1] = 1, math.nan, math.inf, -math.inf
    pairs = Pairs([(0, NO_ROW), (3, NO_ROW), (1, NO_ROW), (2, NO_ROW), (0, 1), (0, 2)], device)
    for rule in (PickRule(2.0, 1.0), PickRule(2.0, 1.0, normalise=True, log_cutoff=-2.0)):
        for choose in (ops.contrast_and_pick, ops.contrast_and_pick_twin):
            tokens, _ = choose(logits, pairs, torch.tensor([rule] * 6, device=device))
            assert tokens.tolist() == [3, 3] + [ops.NOT_FINITE] * 4
