import random

import pytest

from faithsum_fast.errors import FaithsumError
from faithsum_fast.text.limits import ARTICLE, Length, count_words, default_sentences
from faithsum_fast.text.prompts import STYLES
from faithsum_fast.text.sentences import SENTENCEX
from faithsum_fast.text.templates import Template

A, B, C, D = "Dr. Lee met the U.S. team.", "It cost $2.5 million in all.", "Work starts in May.", "Nobody objected."


def kept(length, text, finished=True):
    found = length.keep(text, SENTENCEX, finished)
    return [text[start:end] for start, end in found.sentences], found.full


@pytest.mark.parametrize(
    "text",
    [
        f"{A} {B} {C} {D}",
        f"Here is a summary of the text: {A} {B} {C}",
        f"Sure! Here's the summary:\n\n{A} {B} {C}",
        f"The three most important facts are: \n\n1. {A}\n2. {B}\n3. {C}\n4. {D}",
        f"**Summary:** {A}\n\n{B} {C}",
        f"## Summary\n- {A}\n* {B}\n• {C}",
        f"{A} {B} {A} {B} {C}",
        f"# Team arrives\n\n{A} {B} {C}",
        f"**Team arrives**\n{A} {B} {C}",
        f"Here is a summary of the text. {A} {B} {C}",
        f"以下是摘要：\n{A} {B} {C}",
        f"Lausanne, Switzerland (CNN){A} {B} {C}",
        f"(CNN) {A} {B} {C}",
        f"LONDON (Reuters) - {A} {B} {C}",
    ],
)
def test_preambles_markers_and_repetitions_are_dropped(text):
    assert kept(Length(3), text)[0] == [A, B, C]


@pytest.mark.parametrize(
    "text",
    [
        "Here is where it began, in 1990.",
        "Summary judgment was refused.",
        "-5 degrees was the low.",
        "Of course fees, half were refunded.",
        "Three states voted no: Ohio, Iowa and Utah.",
        "Lee won in 2010. Lee won in 2012.",
        "Lee beat Ray. Ray beat Lee.",
        "No. He said no.",
        "The Senate did not approve the bill. The Senate did approve the bill.",
        "Alice will write the report. Bob will write the report.",
        "Here's why the vote at 10:30 failed.",
        "The Associated Press (AP) – a news agency – was banned.",
        "3. October came.",
        "42.",
        "The Associated Press (AP) said so.",
        "The Associated Press (AP) Stylebook says so.",
    ],
)
def test_sentences_that_only_look_like_those_stay(text):
    assert " ".join(kept(Length(3), text)[0]) == text


def test_a_list_keeps_its_lead_in_and_its_items_stay_apart():
    sentences = kept(Length(3), "The council approved these:\n- A new school\n- A tax cut")[0]
    summary, spans = Length(3).laid_out(sentences)
    assert summary == "The council approved these: A new school. A tax cut" and spans[1] == (28, 41)


def test_a_text_is_full_only_once_its_last_sentence_is_known_to_have_ended():
    assert kept(Length(1), "Dr. Lee met the U.S.", finished=False) == (["Dr. Lee met the U.S."], False)
    assert kept(Length(2), f"{A} It cost $2.", finished=False)[1] is False
    assert kept(Length(1), f"{A} It", finished=False) == ([A], True)
    assert kept(Length(1), f"{A}\n", finished=False) == ([A], True)


def test_an_article_gets_a_third_sentence_only_after_two_short_ones():
    long = "The " + "very " * 30 + "long one ends."
    assert kept(ARTICLE, f"{A} {B} {C} {D}") == ([A, B, C], True)
    assert kept(ARTICLE, f"{long} {B} Work", finished=False) == ([long, B], True)


def test_words_are_limited_at_a_sentence_end_unless_the_first_is_too_long():
    assert kept(Length(words=15), f"{A} {B} {C}") == ([A, B], True)
    assert Length(words=3).keep(A, SENTENCEX) == ([(0, len("Dr. Lee met"))], True, True)
    assert count_words("今天下雨。") == 3


@pytest.mark.parametrize("seed", range(40))
def test_limits_hold_and_stopping_early_keeps_the_same_text(seed):
    rng = random.Random(seed)
    text = "".join(rng.choice([A, B, C, D, "Yes!"]) + rng.choice([" ", "\n", "\n- ", "\n2. "]) for _ in range(8))
    length = Length(rng.choice([None, 1, 2, 4]), rng.choice([None, 2, 7, 13, 30]), rng.random() < 0.5)
    whole = kept(length, text)[0]
    summary, spans = length.laid_out(whole)
    assert 1 <= len(whole) <= (length.sentences or 99) and len(summary.split()) <= (length.words or 999)
    assert [summary[start:end] for start, end in spans] == ["- " * length.bullets + each for each in whole]
    ends = (end for end in range(1, len(text)) if text[end].isspace())
    if (stop := next((end for end in ends if kept(length, text[:end], finished=False)[1]), None)) is not None:
        assert kept(length, text[:stop])[0] == whole


def test_the_default_length_grows_with_the_document():
    assert [default_sentences("word " * n) for n in (5, 2000, 2001, 4000, 16000, 10**6)] == [3, 3, 4, 5, 9, 12]
    assert default_sentences("Short.", members=5) == 5


def test_a_prompt_asks_for_the_length():
    assert "two bullet points and at most 40 words" in STYLES["brief"].asking_for(Length(2, 40, True)).instruction
    assert Length(20).phrase() == "in 20 sentences" and Length(1).phrase("short") == "in one short sentence"


@pytest.mark.parametrize("style", STYLES.values())
def test_a_message_knows_where_its_source_stands(style):
    for message in (style.focus_after(A, [B, C]), style.focus_before(A, [B, C]), style.points_only([B, C])):
        assert [message.text[start:end] for start, end in message.points] == [B, C]
        assert message.document_start is None or message.text.startswith(A, message.document_start)


def test_a_template_is_filled_once():
    template = Template('{key_sentences}{"a": 1} {{document}} {question} {document}!', "Why {document}?")
    message = template.filled("{question} {0}", ["{x}"])
    assert message.text == '1. {x}\n{"a": 1} {document} Why {document}? {question} {0}!'
    assert message.text[message.document_start :] == "{question} {0}!" and message.points == [(3, 6)]


@pytest.mark.parametrize(("text", "error"), [("{key-sentences}", "takes only"), ("{document}{document}", "once")])
def test_a_mistyped_template_is_refused(text, error):
    with pytest.raises(FaithsumError, match=error):
        Template(text).check("prompt")
