"""The paired loss of benchmarks.quality.prom_quality."""

import numpy as np
import pytest
import torch

from benchmarks.quality.prom_quality import Pair, per_token, read_references
from faithsum_fast.prom import PromForConditionalGeneration as Prom
from tests.conftest import bart_tokenizer  # noqa: F401
from tests.support import tiny_bart

ARTICLE = "The mayor, Ann Okafor, paid 1,250 dollars. She left Lagos at 9. " + "It rained. " * 99 + "So did Paris."
REFERENCE = "Okafor paid 1,250 in Lagos\nShe has 3 homes in Paris"


def test_names_and_numbers_count_where_the_source_has_them(bart_tokenizer):  # noqa: F811
    pair = Pair.of(bart_tokenizer, ARTICLE, REFERENCE, 64, 128)
    every, copied, names, numbers = (bart_tokenizer.decode(np.array(pair.target)[kind]) for kind in pair.kinds.T)
    assert (names.replace(" ", ""), numbers.strip()) == ("OkaforLagos", "1,250")
    assert "paid 1,250" in copied and "Paris" not in copied
    assert every == f" {REFERENCE}{bart_tokenizer.eos_token}"
    assert np.array_equal(Pair.of(bart_tokenizer, ARTICLE, REFERENCE, 64, 6).kinds[:5, 2:], pair.kinds[:5, 2:])


def test_the_loss_is_the_one_that_training_lowers(bart_tokenizer):  # noqa: F811
    pair, model = Pair.of(bart_tokenizer, ARTICLE, REFERENCE, 64, 128), Prom.from_bart(tiny_bart())
    (sums,), aucs = read_references(model, [pair._replace(kinds=np.ones_like(pair.kinds))])
    loss = model(torch.tensor([pair.source]), labels=torch.tensor([pair.target])).loss.item()
    assert sums[0] / len(pair.target) == pytest.approx(loss, rel=1e-5) and aucs.shape == (1, 1)


def test_tokens_weigh_the_same_and_whole_articles_are_resampled():
    sums, counts = np.array([[9.0, 4, 0], [5, 0, 0]]), np.array([[9, 2, 0], [1, 0, 0]])
    assert per_token(sums, counts) == "1.400 (1.000 to 5.000) | 2.000 (2.000 to 2.000) | no tokens"
