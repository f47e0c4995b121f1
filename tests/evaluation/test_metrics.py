import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product

import numpy as np
import pytest
import spacy
import torch
from rouge_score.rouge_scorer import RougeScorer
from transformers import (
    AlbertTokenizer,
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertTokenizer,
    RobertaTokenizer,
)

from faithsum_fast import FaithsumError
from faithsum_fast.checking.classifier import PairClassifier
from faithsum_fast.checking.support import Checker, Claim
from faithsum_fast.evaluation import factscore, judges
from faithsum_fast.evaluation.scoring import METRICS, Evaluator, Example, corpus_values
from faithsum_fast.evaluation.summac import conv, zero_shot
from faithsum_fast.profiling.random_models import TINY_BART
from faithsum_fast.text.sentences import Document
from tests.support import ARTICLES, DOCUMENTS, recorded_steps

DOCUMENT = "A storm closed the harbour on Friday. Two ferries were cancelled. Ok. It reopened on Sunday."
SUMMARY = "The harbour reopened on Sunday. Storms were closing the ferries."
REFERENCE = "A storm closed the harbour. Ferries ran again on Sunday."
EXAMPLE = Example(DOCUMENT, SUMMARY, REFERENCE)
KEY = "sk-only-for-this-test"
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
SHAPE |= {"initializer_range": 0.5}


def score(metric, example=EXAMPLE, **options):
    (values,) = Evaluator([metric], **options).score([example])
    return values


def tiny_bert(folder, labels=None):
    words = sorted(set(f"{DOCUMENT} {SUMMARY} {REFERENCE} {DOCUMENTS[1]}".lower().replace(".", " . ").split()))
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    names = {"id2label": dict(enumerate(labels))} if labels else {}
    config = AutoConfig.for_model("bert", vocab_size=len(vocabulary), **SHAPE, **names)
    torch.manual_seed(0)
    (AutoModelForSequenceClassification if labels else AutoModel).from_config(config).save_pretrained(folder)
    BertTokenizer(vocab=vocabulary, model_max_length=512).save_pretrained(folder)
    return str(folder)


def classify(folder, pairs, most_tokens):
    """[pairs, labels], by transformers alone."""
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    encoded = (tokenizer(*pair, truncation=True, max_length=most_tokens, return_tensors="pt") for pair in pairs)
    return torch.cat([model(**each).logits for each in encoded]).softmax(1).detach().numpy()


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("nli"), ["contradiction", "neutral", "entailment"])


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a relative name, since bert-score looks for `t5` in the whole of it
    return tiny_bert("encoder")


@pytest.fixture(scope="module")
def ruler(tmp_path_factory):
    kinds = {"New York": "GPE", "US": "GPE", "the Who": "ORG", "Bank of Wales": "ORG", "Friday": "DATE"}
    pipeline, folder = spacy.blank("en"), tmp_path_factory.mktemp("ruler")
    pipeline.add_pipe("entity_ruler").add_patterns([{"label": kind, "pattern": text} for text, kind in kinds.items()])
    pipeline.to_disk(folder)
    return str(folder)


@pytest.mark.parametrize("stem", [False, True])
def test_rouge_agrees_with_its_library(stem):
    kinds = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
    expected = RougeScorer(kinds, stem).score(REFERENCE.replace(". ", ".\n"), SUMMARY.replace(". ", ".\n"))
    found = score("rouge", stem=stem)
    assert found == pytest.approx({kind: 100 * expected[kind].fmeasure for kind in kinds})
    assert found["rougeLsum"] > found["rougeL"] and found != score("rouge", stem=not stem)


def test_fragments_on_the_worked_examples():
    assert score("fragments", Example("a a a b", "a a b")) == pytest.approx(
        {"coverage": 100, "density": 5 / 3, "copy_length": 1.5, "compression": 4 / 3}
    )
    assert score("fragments", Example("A b e c d", "x c d a b")) == pytest.approx(
        {"coverage": 80, "density": 1.6, "copy_length": 2, "compression": 1}
    )


def test_novelty_counts_distinct_ngrams_whatever_their_case_and_punctuation():
    found = score("novelty", Example("One two, three.", "one TWO new new"))
    assert list(found.values()) == pytest.approx([100 / 3, 200 / 3, 100, 100])


def test_copied_ngrams_and_their_positions(encoder):
    example = Example("a storm closed the harbour", "a storm closed ferries", "storm closed the harbour on sunday")
    assert list(score("copied", example, copy_tokenizer=encoder).values()) == pytest.approx([400 / 7, 40, 0, 0])
    scored = Evaluator(["positions"], copy_tokenizer=encoder).score([example, Example("a storm", "a storm")])
    corpus = corpus_values(scored)
    assert len(corpus) == 20
    shares = {"position_00": 40, "position_20": 20, "position_40": 20, "position_50": 20}
    assert {name: share for name, share in corpus.items() if share} == pytest.approx(shares)


def test_bertscore_agrees_with_its_library(encoder):
    from bert_score import score as library_score

    summaries = [SUMMARY, " ", DOCUMENTS[1], SUMMARY]
    evaluator = Evaluator(["bertscore"], bertscore_model=encoder, bertscore_layer=2)
    found = [list(each.values()) for each in evaluator.score([Example(DOCUMENT, s, REFERENCE) for s in summaries])]
    assert found.pop(1) == [0, 0, 0]
    expected = library_score([SUMMARY, DOCUMENTS[1], SUMMARY], [REFERENCE] * 3, model_type=encoder, num_layers=2)
    np.testing.assert_allclose(found, 100 * torch.stack(expected, 1), atol=1e-3)
    assert evaluator.models == {"bertscore": "encoder, layer 2"}


def test_bertscore_reads_robertas_first_word_after_a_space(tmp_path, monkeypatch, tokenizer):
    """The oracle is the definition, since under transformers 5 the library itself leaves the space out."""
    monkeypatch.chdir(tmp_path)
    learnt = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    vocabulary = learnt["vocab"] | {name: 600 + i for i, name in enumerate(["<s>", "</s>", "<unk>", "<mask>"])}
    own = RobertaTokenizer(vocab=vocabulary, merges=list(map(tuple, learnt["merges"])), pad_token="<|pad|>")
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model("roberta", vocab_size=604, pad_token_id=0, **SHAPE)).eval()
    for part in (model, own):
        part.save_pretrained("encoder")

    def defined(space):
        encoded = (own(space + text, return_tensors="pt") for text in (SUMMARY, REFERENCE))
        states = (model(**each, output_hidden_states=True).hidden_states[2][0].detach() for each in encoded)
        summary, reference = (torch.nn.functional.normalize(each) for each in states)
        cosines = 100 * summary @ reference.T
        precision, recall = (float(cosines.amax(axis)[1:-1].mean()) for axis in (1, 0))
        return pytest.approx([precision, recall, 2 * precision * recall / (precision + recall)], abs=1e-3)

    found = list(score("bertscore", bertscore_model="encoder", bertscore_layer=2).values())
    assert found == defined(" ") and found != defined("")


def test_alberts_pairs_have_their_segments():
    pieces = [(piece, -1.0) for piece in ("<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]", "▁it", "▁fell", "▁rose")]
    torch.manual_seed(0)
    config = AutoConfig.for_model("albert", vocab_size=len(pieces), embedding_size=16, **SHAPE)
    model = AutoModelForSequenceClassification.from_config(config).eval().requires_grad_(False)
    ids, segments = torch.tensor([[2, 5, 6, 3, 7, 3]]), torch.tensor([[0, 0, 0, 0, 1, 1]])
    expected, without = (model(ids, token_type_ids=each).logits.softmax(1)[0] for each in (segments, None))
    classifier = PairClassifier("tiny", model, AlbertTokenizer(vocab=pieces))
    found = classifier.probabilities([("it fell", "rose"), ("it fell it fell", "it rose")])[0]
    assert found == pytest.approx(expected.numpy(), rel=1e-2) and found != pytest.approx(without.numpy(), rel=0.5)


@pytest.mark.parametrize(("family", "most"), [("bert", 40), ("albert", 40), ("roberta", 38), ("bart", 40)])
def test_only_robertas_kind_loses_positions(bart_tokenizer, family, most):
    shape = TINY_BART if family == "bart" else SHAPE | {"vocab_size": 600}
    config = AutoConfig.for_model(family, max_position_embeddings=40, **shape)
    model = AutoModelForSequenceClassification.from_config(config).eval().requires_grad_(False)
    classifier = PairClassifier("tiny", model, bart_tokenizer)
    assert classifier.most_tokens == most and classifier.probabilities([(DOCUMENT, SUMMARY)]).sum() == pytest.approx(1)


def test_bertscore_with_a_tokenizer_that_names_no_limit(encoder):
    options, long = {"bertscore_model": encoder, "bertscore_layer": 1}, Example(DOCUMENT, SUMMARY * 60, REFERENCE)
    expected = score("bertscore", long, **options)
    AutoTokenizer.from_pretrained(encoder, model_max_length=int(1e30)).save_pretrained(encoder)
    assert score("bertscore", long, **options) == expected
    for layer, message in ((None, "no tuned layer"), (4, "has 3 layers")):
        with pytest.raises(FaithsumError, match=message):
            score("bertscore", bertscore_model=encoder, bertscore_layer=layer)


def test_summac_on_the_worked_example():
    assert conv(np.array([[0.005], [0.5], [0.992]])) == pytest.approx(0.884955, abs=1e-5)
    assert conv(np.full((15, 1), 0.005)) == pytest.approx(0.217008, abs=1e-5)
    assert conv(np.array([[0.995]])) == conv(np.array([[1.0]])) > conv(np.array([[0.9949]]))
    assert conv(np.array([[0.5] * 10 + [1.0]])) == pytest.approx(conv(np.array([[0.5]])))
    assert zero_shot(np.array([[0.9, 0.1], [0.2, 0.3]]), np.array([[0.0, 0.6], [0.4, 0.1]])) == pytest.approx(0.1)


def test_summac_reads_every_pair_of_sentences(nli):
    premises = [sentence for sentence in Document.split(DOCUMENT).sentences if sentence != "Ok."]
    table = classify(nli, product(premises, Document.split(SUMMARY).sentences), 500).reshape(3, 2, 3)
    expected = {"summac_zs": 100 * zero_shot(table[..., 2], table[..., 0]), "summac_conv": 100 * conv(table[..., 2])}
    evaluator = Evaluator(["summac"], summac_model=nli)
    found, no_pairs = evaluator.score([EXAMPLE, Example(DOCUMENT, "Too short.")])
    assert found == pytest.approx(expected, abs=1e-2)
    assert no_pairs == pytest.approx({"summac_zs": 0, "summac_conv": 20.0109}, abs=1e-3)
    assert any("weights suit" in note for note in evaluator.notes)
    assert not any("weights suit" in note for note in Evaluator(["summac"]).notes)


@pytest.mark.parametrize(("labels", "correct"), [(["LABEL_0", "LABEL_1"], 0), (["INCORRECT", "CORRECT"], 1)])
def test_factcc_is_the_share_of_sentences_classed_correct(tmp_path, labels, correct):
    folder, claims = tiny_bert(tmp_path, labels), Document.split(DOCUMENTS[1]).sentences
    verdicts = classify(folder, [(ARTICLES[2], claim) for claim in claims], 512).argmax(1)
    found = score("factcc", Example(ARTICLES[2], DOCUMENTS[1]), factcc_model=folder)
    assert found == pytest.approx({"factcc": 100 * np.mean(verdicts == correct)})


def test_support_pools_sentences_over_the_corpus(nli):
    examples = [Example(DOCUMENTS[1], DOCUMENTS[1]), Example(DOCUMENT, ""), EXAMPLE]
    checker, expected = Checker.load(nli, "float32"), []
    for document, summary, _ in examples:
        claims = [Claim(text, Document.split(document)) for text in Document.split(summary).sentences]
        expected.append(sum(checker.entailment_verdicts([claim])[0].entailment < 0.5 for claim in claims))
    scored = Evaluator(["support"], support_model=nli, dtype="float32").score(examples)
    assert [list(values.values()) for values in scored] == [[7, expected[0]], [0, 0], [2, expected[2]]]
    counts = [{"sentences": 1, "unsupported_sentences": 1}, {"sentences": 7, "unsupported_sentences": 1}]
    assert corpus_values(counts) == {"sentences": 4, "unsupported_sentences": 1, "unsupported_percent": 25}


def test_entity_coverage_pools_mentions(ruler):
    examples = [
        Example("York is near the\nwho.", "On Friday New York met the Who and the US.", "The US, of all places."),
        Example("Nothing of note.", "The Bank of Wales shut.", "Wales and New York lost a bank."),
    ]
    scored = Evaluator(["entities"], entities_model=ruler).score(examples)
    assert [list(values["entity_counts"].values()) for values in scored] == [[3, 1, 2, 1, 1], [1, 1, 0, 1, 0]]
    assert corpus_values([*scored, scored[0]]) == pytest.approx(
        {"entity_precision": 300 / 7, "entity_recall": 200 / 3, "entity_f1": 1200 / 23}
        | {"entity_source_precision": 400 / 7}
    )


def test_an_empty_summary_scores_in_every_metric(nli, encoder, ruler, model_folder):
    models = {"bertscore_model": encoder, "summac_model": nli, "support_model": nli, "entities_model": ruler}
    models |= {"factcc_model": tiny_bert("factcc", ["CORRECT", "INCORRECT"]), "factscore_model": model_folder}
    evaluator = Evaluator(["all"], copy_tokenizer=model_folder, bertscore_layer=1, **models)
    assert evaluator.metrics == tuple(METRICS)
    scored = evaluator.score([Example(DOCUMENT, summary, REFERENCE) for summary in ("", " \n")])
    assert {name for name, value in corpus_values(scored).items() if value} == {"summac_conv"}
    scored += evaluator.score([EXAMPLE])
    assert json.loads(json.dumps(scored, allow_nan=False)) == scored
    assert list(scored[0]) == list(scored[2])


def test_what_cannot_be_scored_is_refused(nli, tmp_path):
    spacy.blank("en").to_disk(tmp_path / "blank")
    for metric, options, message in [
        ("roug", {}, "unknown metric 'roug'"),
        ("rouge", {"stemming": True}, "unknown option 'stemming'"),
        ("factcc", {}, "--factcc-model"),
        ("factcc", {"factcc_model": nli}, "no FactCC checkpoint"),
        ("entities", {"entities_model": str(tmp_path / "absent")}, "cannot load the spaCy pipeline"),
        ("entities", {"entities_model": str(tmp_path / "blank")}, "finds no entities"),
    ]:
        with pytest.raises(FaithsumError, match=message):
            score(metric, **options)
    with pytest.raises(FaithsumError, match="no `reference`, which is needed for rouge"):
        score("rouge", Example(DOCUMENT, SUMMARY, " "))
    everything = Evaluator(["all"])
    assert "factcc" not in everything.metrics and "factcc is left out" in everything.notes[-1]


def test_vacuous_facts_are_dropped():
    listing = "Facts:\n- It rained hard.\r\n- Too short.\n- Someone was there.\n- They went home to\n2. A dam broke."
    assert factscore.facts_in(listing) == ["It rained hard.", "A dam broke."]


def test_the_local_judge_reads_a_document_once(model_folder, llama, tokenizer, monkeypatch):
    facts = [f"The toll was {number}." for number in range(12)]
    monkeypatch.setattr(factscore, "facts_in", lambda _: facts)  # a random model lists none
    monkeypatch.setattr(factscore, "LISTING_TOKENS", 1)
    evaluator = Evaluator(["factscore"], factscore_model=model_folder, dtype="float32")
    with recorded_steps() as steps:
        found, too_long = evaluator.attempt([Example(DOCUMENTS[1], "One."), Example(ARTICLES[6] * 2, "One.")])
    assert "factscore: the input is too long" in str(too_long)
    head = f"Answer the question based on the given context. {' '.join(DOCUMENTS[1].split())}"
    for fact, verdict in zip(facts, found["verdicts"], strict=True):
        message = {"role": "user", "content": f"{head}\n\nInput: {fact} True or False?\nOutput:"}
        ids = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt").input_ids
        answer = tokenizer.decode(llama(ids).logits[0, -1].argmax(), skip_special_tokens=True)
        assert verdict == {"fact": fact, "answer": answer.strip().lower()}
    listing = len(tokenizer.encode(factscore._SHOWN))
    assert sum(len(step.tokens) for step in steps) < 2 * listing + 3 * ids.numel()


class Endpoint(BaseHTTPRequestHandler):
    """Lists a sentence as its own fact, and finds a fact true if the context holds it. `troubles` come first."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        trouble = self.server.troubles.pop(0) if self.server.troubles else None
        if trouble == "hang":
            self.server.closing.wait(10)
            return
        context, verifying, question = body["messages"][0]["content"].rpartition("\n\nInput: ")
        if verifying:
            text = "Maybe" if "may" in question else str(question.partition(" True or")[0] in context)
        else:
            text = "- " + question.rpartition(factscore.REQUEST)[2]
        if reasons := body["model"].startswith("reasoner"):
            text = (
                ""
                if body.get("max_completion_tokens", 0) < 1000 or "endless" in body["model"]
                else text + "." * bool(verifying)
            )
        reply = {"choices": [{"message": {"content": text}, "finish_reason": "stop" if text else "length"}]}
        if trouble:
            reply = {"error": {"message": f"no luck for {self.headers['Authorization']}"}}
        if reasons and (refused := next((name for name in ("max_tokens", "temperature") if name in body), None)):
            trouble, reply = 400, {"error": {"message": f"Unsupported parameter: '{refused}'"}}
        self.send_response(trouble or 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(judges, "RETRIES", 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.seen, server.troubles, server.closing = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_factscore_at_an_endpoint(endpoint):
    endpoint.troubles = [429]
    summary = "Two ferries were cancelled. Nine ships sank. Two ferries were cancelled. It may rain. No."
    evaluator = Evaluator(["factscore"], factscore_url=endpoint.url)
    (found,) = evaluator.score([Example(DOCUMENT, summary)])
    assert corpus_values([found]) == {"factscore": 25, "facts": 4, "facts_unanswered": 1, "sentences_without_facts": 1}
    assert [verdict["answer"] for verdict in found["verdicts"]] == ["true", "false", "maybe"]
    assert {(path, key, body["model"]) for path, key, body in endpoint.seen} == {
        ("/v1/chat/completions", f"Bearer {KEY}", "gpt-4o-mini")
    }
    assert [body["max_tokens"] for _, _, body in endpoint.seen] == [64] * 6 + [1] * 3
    assert evaluator.models == {"factscore": f"gpt-4o-mini at {endpoint.url}"}


def test_a_reasoning_judge(endpoint):
    example, options = Example(DOCUMENT, "Two ferries were cancelled."), {"factscore_url": endpoint.url}
    assert score("factscore", example, factscore_model="reasoner", **options)["factscore"] == 100
    assert len(endpoint.seen) == 4  # each parameter is refused once
    with pytest.raises(FaithsumError, match="gave no answer"):
        score("factscore", example, factscore_model="reasoner-endless", **options)


@pytest.mark.parametrize(
    ("troubles", "message", "goes_on"),
    [
        ([400], "status 400", True),
        ([401], "set OPENAI_API_KEY", False),
        ([503, 503], "status 503", False),
        (["hang", "hang"], "in 2 tries: Request timed out", False),
        ([200], "did not answer with a chat completion", False),
    ],
)
def test_a_failing_endpoint_loses_no_finished_example_and_shows_no_key(
    endpoint, monkeypatch, troubles, message, goes_on
):
    monkeypatch.setattr(judges, "TIMEOUT_SECONDS", 1 if "hang" in troubles else 60)
    endpoint.troubles = [None, None, *troubles]
    examples = [Example(DOCUMENT, "Two ferries were cancelled.")] * 3
    first, second, third = Evaluator(["factscore"], factscore_url=endpoint.url).attempt(examples)
    assert first["factscore"] == 100
    assert message in str(second) and KEY not in str(second)
    assert third == first if goes_on else str(third) == str(second)
    assert len(endpoint.seen) == 2 + len(troubles) + 2 * goes_on


def test_an_address_must_be_whole_and_hold_no_secret(endpoint):
    bare = endpoint.url.removeprefix("http://")
    for url in ("", bare, f"http://me:{KEY}@{bare}", f"{endpoint.url}?key={KEY}"):
        with pytest.raises(FaithsumError, match="--factscore-url must be") as refusal:
            Evaluator(["factscore"], factscore_url=url)
        assert KEY not in str(refusal.value)
