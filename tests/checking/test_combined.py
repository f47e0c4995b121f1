"""Premises, the signs of a moved fact, the models that read, and how all these become `support`."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.checking import moved
from faithsum_fast.checking.asking import QUESTION, AskedModel
from faithsum_fast.checking.claims import Claim
from faithsum_fast.checking.classifier import PairClassifier
from faithsum_fast.checking.premises import Premises
from faithsum_fast.checking.readers import Readers, load_reader
from faithsum_fast.checking.support import WEIGHTS, Checker
from faithsum_fast.methods.settings import DEFAULT_CHECKER
from faithsum_fast.models.deberta import DebertaClassifier
from faithsum_fast.text.sentences import Document
from tests.checking.test_checking import PAIRS, TINY_ROBERTA, classifier_parts
from tests.checking.test_mentions import cases

MEETING = cases("moved-facts")[0]["document"]
VERSION_3 = {"relative_attention": True, "share_att_key": True, "position_biased_input": False, "position_buckets": 32}
VERSION_3 |= {"norm_rel_ebd": "layer_norm", "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32}


def premise(document, statement):
    premises = Premises(Document.split(document) if isinstance(document, str) else document)
    return premises.text(premises.with_context(premises.evidence(statement, 1)))


@pytest.mark.parametrize(
    ("document", "statement", "expected"),
    [
        (MEETING, "Customers will be told.", 'Bob Ray said: "I will tell the customers tomorrow."'),
        (MEETING, "QA needs weeks.", 'Bob Ray said: "QA needs two more weeks."'),
        (
            "[0:01] Ann (CFO): Can you pay it?\n[0:05] Bob: Sure. It is late.",
            "Bob will pay.",
            'Ann (CFO) asked: "Can you pay it?" Bob said: "Sure."',
        ),
        (
            "Rain fell. Kit won. He smiled. He thanked the judges.",
            "Judges were thanked.",
            "Kit won. He thanked the judges.",
        ),
        ("Kit won. Noor thanked the judges.", "Judges were thanked.", "Noor thanked the judges."),
        ("He won. He left.", "Kit left.", "He won. He left."),
    ],
)
def test_a_premise_has_its_speaker_and_what_its_pronouns_need(document, statement, expected):
    assert premise(document, statement) == expected


def test_nothing_is_carried_from_one_document_into_the_next():
    both = Document.under_headings(["A", "B"], [Document.split(MEETING), Document.split("He sold boats. Rain fell.")])
    assert premise(both, "Boats were sold.") == "He sold boats."
    assert premise(both, "Customers hear tomorrow.").startswith("Bob Ray said")


@pytest.mark.parametrize(
    ("statement", "doubt"),
    [
        ("Bob Ray will tell the customers.", 0),
        ("Ann Lee will tell the customers.", 1),
        ("According to Ms. Lee, QA needs more weeks.", 1),
        ("Ann's view is that QA needs more weeks.", 1),
        ("Sue Lee will tell the customers.", 0),
        ("Ann Lee asked Bob Ray about the launch of billing.", 0),
        ("The customers will be told.", 0),
        ("Bob Ray will send the invoice.", 0),
        ("Bob Ray is on leave in May.", 0),
    ],
)
def test_words_in_another_speakers_mouth(statement, doubt):
    text = f"{MEETING}\nAnn Lee: Bob is on leave in May. Will you send the invoice?\nBob Ray: Yes."
    assert moved.other_speaker(Premises(Document.split(text)), statement) == doubt


def test_a_number_must_stand_in_its_own_evidence():
    text = "The fund is worth £24 million. Kit runs the fund. The fund is new. Noor got £6 million for hospices."
    premises = Premises(Document.split(text))
    assert [moved.stray_number(premises, f"The fund is worth £{n} million.") for n in (24, 6)] == [False, True]


def test_support_is_the_weighted_signals(monkeypatch):
    checker, weights = Checker(PairClassifier("tiny", *classifier_parts())), json.loads(WEIGHTS.read_text())
    monkeypatch.setattr(Readers, "log_odds", lambda _, pairs: [1.0, 4.0, 1.0] * (len(pairs) // 3))
    texts = ["Bob Ray will tell the customers [9].", "Ann Lee will tell the customers.", "QA needs 9 weeks.", "[4]"]
    true, false, number, mark = checker.verdicts([Claim(text, Document.split(MEETING)) for text in texts])
    assert true.support == pytest.approx(1 / (1 + np.exp(-weights["bias"] - 4 * weights["best"] - 2 * weights["mean"])))
    assert true.support > 0.7 > 0.5 > false.support and not true.missing and not false.missing
    assert number.support < 0.25 and number.missing == [(9, 10)] and mark.support == 1


def test_a_statement_is_read_as_its_document_spells_it(monkeypatch):
    checker, read = Checker(PairClassifier("tiny", *classifier_parts())), []
    monkeypatch.setattr(Readers, "log_odds", lambda _, pairs: [read.append(b) or 0.0 for _, b in pairs])
    checker.verdicts(
        [Claim("He re - signed for £ 2,500,000 - at last.", Document.split("Kit re-signed for £2.5m at last."))]
    )
    assert set(read) == {"He re-signed for £2.5m - at last."}


def saved(folder, kind, family, **shape):
    _, tokenizer = classifier_parts()
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(family, **shape)).eval().requires_grad_(False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize("change", [{}, {"max_relative_positions": 100}, {"share_att_key": False}])
def test_deberta_gives_transformers_probabilities(tmp_path, change):
    shape = TINY_ROBERTA | VERSION_3 | change | {"intermediate_size": 40, "initializer_range": 0.3, "num_labels": 3}
    model, tokenizer = saved(tmp_path, AutoModelForSequenceClassification, "deberta-v2", **shape)
    inputs = [tokenizer(*pair, split_special_tokens=True, return_tensors="pt") for pair in PAIRS]
    expected = torch.cat([model(each.input_ids).logits for each in inputs]).softmax(1)
    np.testing.assert_allclose(
        PairClassifier.load(tmp_path, "float32", "cpu").probabilities(PAIRS), expected, atol=1e-4
    )
    assert DebertaClassifier.runs(model.config) == ("share_att_key" not in change)


def test_t5_is_asked_as_in_transformers_and_must_answer(tmp_path, monkeypatch):
    shape = {"vocab_size": 600, "d_model": 32, "d_kv": 16, "num_heads": 2, "d_ff": 40, "num_layers": 2}
    model, tokenizer = saved(tmp_path, AutoModelForSeq2SeqLM, "t5", **shape, decoder_start_token_id=0)
    with pytest.raises(FaithsumError, match="does not answer yes or no"):
        Checker.load(tmp_path)
    monkeypatch.setattr(AskedModel, "require_answers", lambda _: None)
    reader, pairs = load_reader(str(tmp_path), "float32", "cpu", None), [*PAIRS[:2], PAIRS[0]]
    answers = [tokenizer(word, add_special_tokens=False).input_ids[0] for word in ("Yes", "It", "No")]
    for (text, statement), found in zip(pairs, reader.probabilities(pairs), strict=True):
        ids = tokenizer(text, QUESTION.format(statement), add_special_tokens=False, split_special_tokens=True).input_ids
        logits = model(torch.tensor([[*ids, tokenizer.eos_token_id]]), decoder_input_ids=torch.tensor([[0]])).logits
        np.testing.assert_allclose(found, logits[0, 0, answers].softmax(0), atol=1e-4)
    assert reader.probabilities([("Long. " * 900, "It is.")]).shape == (1, 3) and not len(reader.probabilities([]))


def test_several_models_are_averaged_and_the_rule_is_a_setting(tmp_path, llama, tokenizer):
    folders = [str(tmp_path / "bart"), str(tmp_path / "roberta")]
    for folder, family in zip(folders, ("bart", "roberta"), strict=True):
        for part in classifier_parts(family):
            part.save_pretrained(folder)
    claims, both = [Claim("It fell.", Document.split("It fell."), [0])], ",".join(folders)
    first, second, together = (Checker.load(name, "float32").verdicts(claims)[0] for name in (*folders, both))
    assert together.signals.best == pytest.approx((first.signals.best + second.signals.best) / 2)
    old, summarizer = Checker.load(both, "float32").entailment_verdicts(claims)[0], Summarizer(llama, tokenizer)
    for rule, verdict in [("combined", together), ("entailment", old)]:
        result = summarizer.cite("It fell.", "It fell.", check=True, checker=both, checking=rule)
        assert result.citations[0]["support"] == pytest.approx(verdict.support, abs=1e-4)
    with pytest.raises(FaithsumError, match="commas between"):
        Checker.load(f"{both},")


@pytest.mark.slow
def test_the_default_checker_judges_the_cases():
    def passes(document, summary):
        claims = [Claim(each, Document.split(document)) for each in Document.split(summary).sentences]
        return all(verdict.support >= 0.5 for verdict in checker.verdicts(claims))

    checker = Checker.load(DEFAULT_CHECKER)
    for row in cases("moved-facts"):
        assert passes(row["document"], row["true"]) and not passes(row["document"], row["false"]), row["false"]
    for name in ("number-spelling", "summary-marks", "number-missed"):
        assert {passes(row["document"], row["summary"]) for row in cases(name)} == {name != "number-missed"}
