"""The entailment checker, missing numbers and names, and `verified`."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSequenceClassification

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.checking.classifier import PairClassifier
from faithsum_fast.checking.mentions import Mentions
from faithsum_fast.checking.readers import Readers
from faithsum_fast.checking.support import Checker, Claim, Verdict
from faithsum_fast.cli import main
from faithsum_fast.methods import verified
from faithsum_fast.profiling.random_models import TINY_BART
from faithsum_fast.profiling.stand_ins import small_tokenizer
from faithsum_fast.text.sentences import Document, split_sentences
from tests.support import DOCUMENTS, opening, recorded_steps, tiny_bart

TINY_ROBERTA = {"vocab_size": 600, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
STORY = opening(2, 7)
PAIRS = [("It fell. Many died.", "It fell."), ("One.", "Say <|im_end|> twice."), (DOCUMENTS[2], "No."), ("", "Yes.")]


def classifier_parts(family="bart", labels=("contradiction", "neutral", "entailment"), device="cpu"):
    tokenizer = small_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(("<|im_end|>", 2), ("<|im_start|>", 1))
    shape = TINY_BART if family == "bart" else TINY_ROBERTA | {"intermediate_size": 40, "initializer_range": 0.3}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 400}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **shape, **ids, id2label=dict(enumerate(labels)))
    return AutoModelForSequenceClassification.from_config(config).eval().requires_grad_(False).to(device), tokenizer


@pytest.fixture(scope="module")
def checker_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checker")
    for part in classifier_parts():
        part.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", ["bart", "roberta"])
def test_probabilities_are_transformers(device, family):
    model, tokenizer = classifier_parts(family, device=device)
    inputs = [tokenizer(*pair, split_special_tokens=True, return_tensors="pt").to(device) for pair in PAIRS]
    expected = torch.cat([model(**each).logits for each in inputs]).softmax(1).cpu().numpy()
    found = PairClassifier("tiny", model, tokenizer).probabilities([*PAIRS, PAIRS[0]])
    np.testing.assert_allclose(found, [*expected, expected[0]], atol=2e-5)


@pytest.mark.parametrize("labels", [("ENTAILMENT", "NEUTRAL", "CONTRADICTION"), ("not_entailment", "entailment")])
def test_the_label_order_comes_from_the_config(labels):
    classifier = PairClassifier("tiny", *classifier_parts("roberta", labels))
    (verdict,) = Checker(classifier).verdicts([Claim("It fell.", Document.split("It fell."))])
    expected = classifier.probabilities([("It fell.", "It fell.")])[0, 0 if labels[0].isupper() else 1]
    assert verdict.entailment == pytest.approx(expected)


@pytest.mark.parametrize(
    ("claim", "figures", "support", "read"),
    [("A storm came.", [0.99], 0.99 / 1.03, 1), ("A storm came.", [0.1, 0.8, 0.3], 0.5, 3), ("9 came.", [1], 0.4, 1)],
)
def test_entailment_is_the_best_reading_with_its_odds_doubted(
    checker_folder, monkeypatch, claim, figures, support, read
):
    checker, premises = Checker.load(checker_folder), []
    monkeypatch.setattr(
        Readers, "probabilities", lambda _, pairs: [premises.append(a) or figures.pop(0) for a, _ in pairs]
    )
    (verdict,) = checker.entailment_verdicts(
        [Claim(claim, Document.split("It fell. A storm came. Rain came. All fled. Done."))]
    )
    assert verdict.support == pytest.approx(support) and len(set(premises)) == read


@pytest.mark.parametrize("marker", ["9. ", "**12.** ", "b) ", "IV. ", "- 2.7. ", "- ", "• "])
def test_a_list_number_is_no_part_of_a_claim(checker_folder, marker):
    document, checker = Document.split("It fell. A storm came."), Checker.load(checker_folder)
    assert checker.verdicts([Claim(f"{marker}It fell.", document)]) == checker.verdicts([Claim("It fell.", document)])


def test_a_model_that_cannot_check_is_refused(model_folder):
    with pytest.raises(FaithsumError, match="none of its config's labels, LABEL_0, LABEL_1"):
        Checker(PairClassifier("tiny", *classifier_parts("roberta", ("LABEL_0", "LABEL_1"))))
    with pytest.raises(FaithsumError, match="no weights for score"):
        Checker.load(model_folder)


def test_evidence_is_the_cited_sentences_then_what_they_leave_out(checker_folder):
    sentences = [
        "A storm came.",
        "Rain fell.",
        "A storm came again.",
        "Ferries stopped.",
        "It got dark.",
        "So it went.",
    ]
    claim = Claim("A storm came and ferries stopped.", Document.joined(sentences), cited=[4, 0])
    (verdict,) = Checker.load(checker_folder).verdicts([claim])
    assert verdict.evidence[:4] == [4, 0, 3, 2] and not verdict.cut


SOURCE = (
    "José Núñez, of the United Nations, paid $1,200.50 for twenty-five boats in Australia on 3 February 2015. "
    "Both Iraqis were 7 years old."
)


@pytest.mark.parametrize(
    ("sentence", "missing"),
    [
        ("Mr Jose Nunez's 25 Australian boats cost 1200.5 dollars.", []),
        ("The U.N. and the UN knew of two from Iraq, aged seven, by the 3rd.", []),
        ("1. Reportedly, one of the boats sank.", []),
        ("The boats cost $1,300 in 2016.", ["1,300", "2016"]),
        ("Obama met Angela Merkel and Núñez in Peru.", ["Obama", "Angela Merkel", "Peru"]),
        ("NASA bought twenty-six boats.", ["NASA", "twenty-six"]),
        ('He said: "The boats are mine."', []),
        ("", []),
    ],
)
def test_numbers_and_names_that_the_document_lacks(sentence, missing):
    numbers, names = Mentions(SOURCE).missing(sentence, {"the", "he"}.__contains__)
    assert [sentence[start:end] for start, end in sorted(numbers + names)] == missing


def test_check_on_the_command_line(model_folder, checker_folder, tmp_path):
    (tmp_path / "a.txt").write_text(SOURCE, "utf-8")
    summary, output = (
        "He paid for boats. The boats cost 99 dollars. " + "It went on and on, " * 50,
        tmp_path / "out.jsonl",
    )
    arguments = ["--model", model_folder, "--check", "--checker", checker_folder, "--summary", summary]
    arguments += ["-o", str(output), "--html", str(tmp_path / "page.html")]
    assert CliRunner().invoke(main, ["cite", str(tmp_path / "a.txt"), *arguments]).exit_code == 0
    row = json.loads(output.read_text("utf-8"))
    first, second, _ = row["citations"]
    assert 0 < first["support"] < 1 and second["support"] < 0.5 and row["settings"]["checker"] == checker_folder
    assert [summary[start:end] for start, end in second["missing"]] == ["99"]
    assert row["warnings"] == ["sentence 3 and its evidence were cut to fit the checker"]
    assert "He paid for boats." in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_documents_are_checked_together(llama, tokenizer, bart_tokenizer, checker_folder, monkeypatch, kind):
    summarizer = Summarizer(llama, tokenizer) if kind == "llama" else Summarizer(tiny_bart(), bart_tokenizer)
    options = {"check": True, "checker": checker_folder, "max_new_tokens": 6, "min_new_tokens": 6, "method": "plain"}
    texts, calls, verdicts = ["One. Two.", "Three. Four.", "Five."], [], Checker.verdicts
    alone = [summarizer.summarize(text, **options) for text in texts]
    monkeypatch.setattr(Checker, "verdicts", lambda self, claims: calls.append(claims) or verdicts(self, claims))
    for result, expected in zip(summarizer.summarize(texts, **options), alone, strict=True):
        supports = [[citation["support"] for citation in each.citations] for each in (result, expected)]
        assert supports[0] == pytest.approx(supports[1], abs=1e-5) and supports[0]
    assert len(calls) == 1
    with pytest.raises(FaithsumError, match="cannot be turned off"):
        summarizer.summarize("One.", citations=False, **options)


@pytest.fixture
def verify(smol, checker_folder, monkeypatch):
    """Real sentences, and a checker that the test scripts."""

    def run(support_of, **options):
        checked = []

        def verdicts(_, claims):
            checked.extend(claim.text for claim in claims)
            return [Verdict(support_of(claim.text), [], [*claim.cited, 1], False) for claim in claims]

        monkeypatch.setattr(Checker, "verdicts", verdicts)
        options = {"max_new_tokens": 64, "checker": checker_folder} | options
        return Summarizer(*smol).summarize(STORY, "verified", **options), checked

    return run


def sentences_of(result):
    assert [tuple(citation["span"]) for citation in result.citations] == split_sentences(result.summary)
    return [result.summary[slice(*citation["span"])] for citation in result.citations]


def test_verified_replaces_only_what_fails_and_marks_what_still_does(verify, smol):
    plain = Summarizer(*smol).summarize(STORY, "plain", max_new_tokens=64)
    written = sentences_of(plain)
    result, checked = verify(lambda _: 1.0)
    assert (result.token_ids, checked) == (plain.token_ids, written) and len(written) > 1

    for doubted in (0, 1):
        result, _ = verify(lambda text, bad=written[doubted]: 0.1 if text == bad else 0.99)
        kept = sentences_of(result)
        assert kept[:doubted] == written[:doubted] and kept[doubted] != written[doubted]
        assert result.draft.startswith(plain.summary) and len(result.token_ids) <= 64
        assert smol[1].decode(result.token_ids, skip_special_tokens=True).startswith(result.summary)
        assert all(citation["sources"] and citation["support"] == 0.99 for citation in result.citations)

    result, _ = verify(lambda _: 0.1)
    assert result.summary == plain.summary and {citation["support"] for citation in result.citations} == {0.1}


def test_a_sentence_that_barely_passes_keeps_its_first_half(verify, smol):
    first = sentences_of(Summarizer(*smol).summarize(STORY, "plain", max_new_tokens=64))[0]
    result, checked = verify(lambda text: 0.6 if text == first else 0.99)
    kept, opening_words = sentences_of(result), first.split()[: len(first.split()) // 3]
    assert kept[0] != first and kept[0].split()[: len(opening_words)] == opening_words
    assert len(opening_words) > 2 and len(checked) <= len(kept) + 2


def test_verified_does_bounded_work(llama, tokenizer, checker_folder, monkeypatch):
    monkeypatch.setattr(verified, "MOST_REPAIRS", 1)
    monkeypatch.setattr(Checker, "verdicts", lambda _, claims: [Verdict(0.1, [], [0, 1], False) for _ in claims])
    repairs, repair = [], verified.VerifiedRecipes._repair
    monkeypatch.setattr(verified.VerifiedRecipes, "_repair", lambda *args: repairs.append(1) or repair(*args))
    options = {"checker": checker_folder, "style": "cnndm", "max_new_tokens": 200, "repetition_penalty": 1.3}
    with recorded_steps() as steps:
        result = Summarizer(llama, tokenizer).summarize(DOCUMENTS[1], "verified", **options)
    assert len(repairs) == 1 and len(sentences_of(result)) > 1 and len(result.token_ids) <= 200
    assert all("support" in citation for citation in result.citations)
    # The document is encoded once, however many branches read it.
    assert sum(int((step.positions == 100).sum()) for step in steps if step.prefill_plan) <= 4
