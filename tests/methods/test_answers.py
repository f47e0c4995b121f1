"""Questions: deciding whether there is an answer, writing it, and sharing the document between questions."""

from dataclasses import replace

import pytest
import torch

from faithsum_fast import Summarizer
from faithsum_fast.engine.requests import Finished, Generation, Score, advance
from faithsum_fast.methods import answers
from faithsum_fast.methods.answers import AnswerRecipes, is_unanswered
from faithsum_fast.methods.base import MethodContext
from faithsum_fast.methods.settings import Settings
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.limits import Length, count_words
from faithsum_fast.text.questions import (
    answer_request,
    claim_of,
    evades,
    is_question,
    is_refusal,
    is_yes_or_no,
    with_grounds,
    yes_or_no_request,
)
from faithsum_fast.text.sentences import Document
from tests.support import DOCUMENTS, opening, prepare, recorded_steps

BRIDGE = Document.split("The council closed the bridge on Monday. Repairs will cost four million pounds.")
REFUSAL, COST, PEOPLE = "The document does not say.", "What will repairs cost?", "Who will do the repairs?"


@pytest.fixture
def always(monkeypatch):
    """A random model's trial would never pass."""
    monkeypatch.setattr(answers, "BIAS", 1e6)


def scripted(llama, tokenizer, question, odds, texts, logprob=-0.1, locations=None, claim_odds=2, **options):
    """The result when the model's odds of Yes, its texts in turn and their confidence are the given ones.

    `claim_odds` are its odds of Yes when it is asked about a trial's claim.
    """
    encoder, texts = ChatEncoder(tokenizer), list(texts)
    settings = Settings("plain", question=question, max_sentences=2, **options)
    recipes = AnswerRecipes(settings, MethodContext(encoder, prepare(llama).config, [tokenizer.eos_token_id]))

    def reply(request):
        if isinstance(request, Score):
            yes = claim_odds if "mention that" in tokenizer.decode(request.prompt) else odds
            first = yes if request.continuation == encoder.encode_reply("Yes").ids else -yes
            return torch.tensor([first] + [50.0] * (len(request.continuation) - 1))
        tokens = encoder.encode_reply(texts.pop(0)).ids
        mass = torch.tensor([[0.0, 0.5]] * len(tokens))
        return Generation(tokens, "stop", mass if request.pooling else None, logprobs=[logprob] * len(tokens))

    result, replies = Summary(0, {}, {}, locations=locations), None
    recipe = recipes.summarize(BRIDGE, result)
    while not isinstance(asked := advance(recipe, replies), Finished):
        replies = list(map(reply, asked))
    assert not texts
    return result, recipes


def test_a_trial_that_passes_is_followed_by_a_cited_answer(llama, tokenizer):
    result, _ = scripted(llama, tokenizer, COST, -1, ["They cost four million.", "They will cost four million pounds."])
    assert result.summary == "They will cost four million pounds." and not is_unanswered(result)
    assert result.citations == [{"span": [0, 35], "sources": [1], "weights": [1.0]}]


@pytest.mark.parametrize(
    ("odds", "trial", "logprob"),
    [
        (-1, "Acme Builders will do the repairs.", -0.3),
        (5, "Acme Builders will do the repairs.", -0.5),  # no Yes makes up for a guess
        (-4, "The council will do the repairs.", -0.1),
        (-0.1, "The builder is not mentioned in the document.", 0.0),
        (-0.1, " ", 0.0),
    ],
)
def test_a_doubtful_trial_is_withheld_and_never_checked(llama, tokenizer, odds, trial, logprob):
    result, recipes = scripted(llama, tokenizer, PEOPLE, odds, [trial], logprob, check=True)
    assert (result.summary, result.draft, is_unanswered(result)) == (REFUSAL, trial.strip(), True)
    assert list(recipes.check_again(BRIDGE, result)) == []
    assert result.citations == [{"span": [0, len(REFUSAL)], "sources": [], "weights": []}]


@pytest.mark.parametrize("trial", ["No, the council closed the bridge.", "No."])
def test_a_no_is_an_answer_and_is_written_with_its_grounds(llama, tokenizer, trial):
    answer = "The council closed it on Monday."
    result, _ = scripted(llama, tokenizer, "Is the bridge open?", -4, [trial, answer], show_prompts=True)
    assert result.summary == answer
    assert "open?" in result.prompts["trial"] and "open or not, and how do we know?" in result.prompts["positive"]


@pytest.mark.parametrize("trial", ["Cyclists are not allowed on the bridge.", "No.", REFUSAL])
def test_a_yes_or_no_on_what_the_document_never_mentions_is_withheld(llama, tokenizer, trial):
    result, _ = scripted(llama, tokenizer, "Are cyclists allowed on the bridge?", -0.1, [trial], logprob=0.0)
    assert (result.summary, result.draft) == (REFUSAL, trial)


def test_a_yes_or_no_made_of_the_documents_words_needs_its_claim_to_be_there(llama, tokenizer):
    question, trial = "Will the council do the repairs?", "Yes, the council will do the repairs."
    result, _ = scripted(llama, tokenizer, question, 3, [trial], claim_odds=0.2, show_prompts=True)
    assert (result.summary, result.draft) == (REFUSAL, trial)
    assert "mention that the council will do the repairs?" in result.prompts["claim"]
    assert scripted(llama, tokenizer, question, -3, [trial, trial], claim_odds=1)[0].summary == trial


def test_a_claim_is_an_answer_without_its_yes_or_no():
    texts = [" No, he left.", "Yes. He left.", "Yes, the document states that he left.", "No one left.", "No.", "yes"]
    assert list(map(claim_of, texts)) == ["he left", "He left", "he left", "No one left", "", ""]


def test_a_trial_that_only_repeats_the_question_is_withheld(llama, tokenizer):
    assert is_unanswered(scripted(llama, tokenizer, "Which bridge was closed?", 1, ["A bridge was closed."])[0])
    assert not evades("Which bridge was closed?", "The A9 bridge was closed.")
    assert not evades("Which was closed, the road or the bridge?", "The bridge was closed.")


def test_a_refusal_that_the_model_contradicts_is_tried_again(llama, tokenizer):
    answer = "Repairs will cost four million pounds."
    assert scripted(llama, tokenizer, COST, 1, [REFUSAL, answer, answer])[0].summary == answer


def test_a_topic_is_decided_by_the_odds_and_by_its_own_answer(llama, tokenizer):
    assert scripted(llama, tokenizer, "the cost", 1, ["It is four million."])[0].summary == "It is four million."
    assert scripted(llama, tokenizer, "the ferry", -2, [])[0].summary == REFUSAL
    assert scripted(llama, tokenizer, "the ferry", 1, ["The text doesn't mention a ferry."])[0].summary == REFUSAL
    partly = "It costs four million. The text does not say who pays."
    assert scripted(llama, tokenizer, "the cost", 1, [partly])[0].summary == partly


@pytest.mark.parametrize(("names", "text"), [("aa", REFUSAL), ("ab", "The documents do not say.")])
def test_the_refusal_counts_the_documents(llama, tokenizer, names, text):
    locations = [{"document": name} for name in names]
    result, _ = scripted(llama, tokenizer, "the ferry", -2, [], locations=locations, citations=False)
    assert (result.summary, result.citations, is_unanswered(result)) == (text, None, True)


def test_a_random_models_answer_is_refused(llama, tokenizer):
    result = Summarizer(llama, tokenizer).summarize(DOCUMENTS[0], question=COST, logprobs=True)
    assert (result.summary, result.token_ids, result.logprobs, result.warnings) == (REFUSAL, [], [], [])


@pytest.mark.parametrize("batch_size", [1, 10])
def test_ten_questions_encode_the_document_once(llama, tokenizer, always, batch_size):
    document = opening(0, 6)
    rows = [{"document": document, "question": f"Who came in on day {day}?"} for day in range(10)]
    with recorded_steps() as steps:
        results = list(Summarizer(llama, tokenizer).summarize(rows, max_new_tokens=4, batch_size=batch_size))
    assert [each.error for each in results] == [None] * 10 and not any(map(is_unanswered, results))
    size = len(tokenizer(document).input_ids)
    positions = torch.cat([step.positions for step in steps])
    assert int((positions < size).sum()) == size


def test_an_answer_follows_the_method_the_seed_and_the_length(llama, tokenizer, always):
    def ask(method="plain", **options):
        options = {"question": "Why {document}?", "max_new_tokens": 40, "show_prompts": True} | options
        return Summarizer(llama, tokenizer).summarize(DOCUMENTS[0], method, **options)

    plain, guided = ask(), ask("attribution-cd")
    assert guided.key_sentences and set(guided.prompts) == {"answerable", "trial", "draft", "positive", "negative"}
    assert all(f"{DOCUMENTS[0]}\n\n" in each and "Why {document}?" in each for each in guided.prompts.values())
    assert ask(speculate=False).token_ids == plain.token_ids != ask("cad", alpha=4).token_ids
    first, again, other = (ask(temperature=1.0, seed=seed).token_ids for seed in (1, 1, 2))
    assert first == again != other
    short = ask(max_words=3, bullets=True, instruction="Use French.")
    assert short.summary.startswith("- ") and count_words(short.summary) <= 3
    assert "at most 3 words" in short.prompts["positive"] and "Use French." in short.prompts["positive"]


def test_a_document_that_fits_leaves_room_for_the_trial(llama, tokenizer):
    config = replace(prepare(llama).config, context=400)
    settings = Settings("plain", question=COST, max_sentences=1, max_new_tokens=1)
    recipes = AnswerRecipes(settings, MethodContext(ChatEncoder(tokenizer), config, [0]))
    sizes = [Document.split("word " * count + "end.") for count in range(200)]
    longest = [each for each in sizes if recipes.fits(each, None)][-1]
    *_, trial = next(recipes.summarize(longest, Summary(0, {}, {})))
    assert 390 < len(trial.prompt) + trial.max_new_tokens <= 400


def test_questions_are_told_from_topics():
    assert all(map(is_question, ["Who won?", "who won", "Is it over", "谁赢了？", "¿Quién ganó?"]))
    assert not any(map(is_question, ["the budget", "Whole foods", "Do-it-yourself shops", "Explain the delay."]))


def test_yes_or_no_questions_are_told_from_others():
    assert all(map(is_yes_or_no, ["Did he win?", "is it over", "Was it dry when they left?", "Did he win or not?"]))
    others = ["Who won?", "Is it red or blue?", "Can you name him?", "Does it say who won?", "Did he win? Why?"]
    assert not any(map(is_yes_or_no, [*others, "Do-it-yourself shops"]))
    assert with_grounds("Did he win or not?") == with_grounds("Did he win")


def test_a_request_is_decided_by_its_topic_and_asked_as_it_stands():
    request = "Tell me about the delay."
    assert yes_or_no_request(request) == yes_or_no_request("the delay")
    assert answer_request(request, Length(3)).endswith(f"Question: {request}")
    assert answer_request("List of names", Length(3)).endswith("say about List of names?")


def test_refusals_are_told_from_answers():
    refusals = [REFUSAL, "The provided text doesn't explicitly state it.", "There is no mention of it in the article."]
    assert all(map(is_refusal, refusals))
    assert not any(map(is_refusal, ["The report does not say who pays.", "The document says that he did not go."]))
