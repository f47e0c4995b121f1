"""The splitter: sentence ends, bounds, wrapped words and speakers."""

import json
import random
import textwrap
import unicodedata
from pathlib import Path

import pytest

from faithsum_fast.text import boundaries, lengths
from faithsum_fast.text.sentences import PUNKT, Document, Splitter
from faithsum_fast.text.speakers import speakers_of
from tests.support import ARTICLES

CASES = Path(__file__).parent / "cases"
ROWS = {path.stem: json.loads(path.read_bytes()) for path in sorted(CASES.glob("split-*.jsonl"))}
CAPTIONS = ROWS["split-unpunctuated"]["document"]


def sentences(text, language="en"):
    return Document.split(text, splitter=Splitter.of({"language": language})).sentences


def read(text):
    """What the model reads of a file."""
    return Document.split(text).tidied(by_line=False)


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if "right_sentences" in row])
def test_cases(name):
    assert sentences(ROWS[name]["document"], "de" if "german" in name else "en") == ROWS[name]["right_sentences"]


@pytest.mark.parametrize(
    "marked",
    [
        "It weighs approx. 5 kg, see Eq. 3 and Tab. 2.| The max. temp. rose.| Jones et al. (2019) agree.",
        "It hit me.| I fell in.| No.| That was in May.| OK.| Ms. Cho came at 7 a.m. Monday.| She is No. 1 here.",
        'She said: "It is over.| We won.| Go home."| Nobody left.| "Why?" he asked.',
        "He paused . . . and went on.| Wait... what now?| They sell Yahoo! shares.",
        "It fell (see p. 3. It is short) at noon.| (Nobody saw it.)| It broke.",
        "It opened in 1871.¹| It burned.²³| It was sold.4| It closed in 1902.5| It costs 3.5 Swiss francs.",
        "It opened.[citation needed]| It burned. [3]| It was sold.[^a]| [The mill](x.html) stands.",
        "<b>It closed.</b>| ~~It opened.~~| Run `a. B` now.| ***Stop!***| Go.",
        "• It fell.| It broke.| • It sank.| It rose.",
        "(a) It fell.| It broke.| (b) It sank.| It rose.",
        'It closed.|"We left," he said.|"It is over."|They use ASP.NET at example.com/a.Html in the anti-U.S. camp.',
        "We thank Ms.Lee and...Bob.|They left.",
        "it fell.| it broke.| nobody came.",
        "It fell. .| It broke. 😀",
        "यह घर है।| वह बड़ा है।",
        "هل وصل؟| نعم وصل.",
        "「はい。」と言った。|次の日に来た。",
    ],
)
def test_ends(marked):
    assert sentences(marked.replace("|", "")) == [each.strip() for each in marked.split("|")]


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("de-AT", "Im 19. Jahrhundert kam sie auf den 3. Platz.| „Das war gut.“| Es war 1890.| Dann ging sie."),
        ("FR", "« Oui ! » dit-il.| Il a vu M. Dupont.| « C'est fini. »| Il part."),
        ("es", "¿Vino el Sr. Ruiz?| ¡Sí!| Llegó tarde."),
    ],
)
def test_languages(language, marked):
    assert sentences(marked.replace("|", ""), language) == [each.strip() for each in marked.split("|")]


def test_punkt_keeps_its_own_ends():
    assert len(PUNKT.spans(ROWS["split-abbreviation"]["document"])) == 7
    assert len(PUNKT.spans(" ".join([CAPTIONS] * 50))) == 1
    assert (
        "Ed- inburgh"
        in Document.split(text := (CASES / "hyphen-wrap.txt").read_text(), False, PUNKT).tidied(False, PUNKT).text
    )
    assert Document.split(text, by_line=True).tidied(by_line=True).text == text.strip()


def test_windows_do_not_show(monkeypatch):
    text = " ".join(" ".join(ARTICLES[:3]).split())
    monkeypatch.setattr(boundaries, "WINDOW", len(text))
    whole = sentences(text)
    monkeypatch.setattr(boundaries, "WINDOW", 97)
    assert sentences(text) == whole and len(whole) > 50


@pytest.mark.parametrize("unit", [CAPTIONS + " ", "x", "港口", "e\u0301", "one, two and ", "a" + " " * 700])
def test_a_source_is_bounded(unit):
    text = unit * (20_000 // len(unit))
    pieces = sentences(text)
    assert max(map(len, pieces)) <= (lengths.LONGEST if "," in unit else lengths.LONGEST_UNPUNCTUATED)
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert not any(unicodedata.combining(piece[0]) for piece in pieces)
    assert " " not in unit or " ".join(pieces).split() == text.split()


def test_captions_are_cut_at_their_lines():
    lines = textwrap.wrap(" ".join([CAPTIONS] * 20), 40)
    pieces = sentences("\n".join(lines) + " now.")
    assert len(pieces) > 5 and "\n".join(pieces) == "\n".join(lines) + " now."
    assert len(sentences(CAPTIONS)) == 2


def test_a_long_true_sentence_stays_whole():
    text = f"It needs {', '.join(['a new roof for the hall'] * 30)}."
    assert sentences(text) == [text]


def test_very_many_sentences_are_grouped(monkeypatch):
    monkeypatch.setattr(lengths, "MOST_SOURCES", 100)
    pieces = sentences("word\n" * 1000)
    assert 50 < len(pieces) <= 100 and "\n".join(pieces) + "\n" == "word\n" * 1000
    assert sentences("Ann: Yes. No.\nBob: So. Go.\n" * 60) == ["Ann: Yes. No.", "Bob: So. Go."] * 60


@pytest.mark.parametrize("line_end", ["\n", "\r\n", " \n  "])
def test_broken_words_are_whole_for_the_model(line_end):
    saved = (CASES / "hyphen-wrap.txt").read_text().replace("\n", line_end)
    clean = (
        "The health board has recommended a new clinic in Edinburgh after a long review of waiting times in the city."
    )
    assert sentences(saved) == [saved.strip()]
    assert read(saved).sentences == read(saved.replace("-", "\xad")).sentences == [clean]
    assert read(clean.replace("clinic", "cli\xadnic")).text == clean


@pytest.mark.parametrize(
    ("broken", "whole"),
    [
        ("COVID-\n19", "COVID-19"),
        ("well-\nknown", "well-known"),
        ("Anglo-\nSaxon", "Anglo-Saxon"),
        ("pre-\nand post-war", "pre- and post-war"),
        ("state-of-\nthe-art", "state-of-the-art"),
        ("long-\nterm or long-term", "long-term or long-term"),
    ],
)
def test_a_words_own_hyphen_stays(broken, whole):
    frame = "The board met on Monday and then it\nagreed to pay for all the {} work in the town."
    assert read(frame.format(broken)).text == frame.replace("\n", " ").format(whole)


def test_wrapped_chinese():
    clean = ROWS["split-scripts"]["document"] * 4
    assert read("\n".join(textwrap.wrap(clean, 25))).sentences == ROWS["split-scripts"]["right_sentences"] * 4


@pytest.mark.parametrize(
    "label",
    ["{}:", "**{}:**", "[00:01:02] {}:", "{} (00:12):", "{} (Hon. A. Rota (North, Lib.)):", ">> {}:", "{} 0:05\n"],
)
def test_each_sentence_knows_its_speaker(label):
    turns = [("Dr. Ann Lee", "We start. Is it done?"), ("Bob", "not yet"), ("Dr. Ann Lee", "Why?"), ("Bob", "Rain.")]
    text = "Minutes\n" + "\n".join(f"{label.format(name)} {said}" for name, said in turns)
    document = Document.split(text)
    found = [
        pair
        for pair in zip(speakers_of(text, document.spans), document.sentences, strict=True)
        if "0:05" not in pair[1]
    ]
    expected = [(None, "Minutes"), ("Dr. Ann Lee", "We start."), ("Dr. Ann Lee", "Is it done?"), *turns[1:]]
    assert [name for name, _ in found] == [name for name, _ in expected]
    assert all(sentence.endswith(said) for (_, sentence), (_, said) in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        *ARTICLES[:3],
        "From: Ann\nTo: Bob\nSubject: Rain\n\nI am late.\n\nFrom: Bob\nTo: Ann\nSubject: Rain\n\nSo are we.",
        "Colour: red\nWeight: 3 kg\nHeight: 2 m",
        "Note: it fell.\nStep 1: lift it.\nNote: it is heavy.\nStep 2: rest.",
    ],
    ids=range(6),
)
def test_other_texts_have_no_speakers(text):
    assert set(speakers_of(text, Document.split(text).spans)) == {None}


FRAGMENTS = [
    *("Dr. Lee left.", "It rained!", "the storm closed the harbour on a cold", "recom-\n", "U.S.", "1. ", "iv."),
    *(" ", " ", "\n", "\n", "\r\n", "\n\n", "\u2028", "\x0c", "\t", "\xa0", "\xad", "\xad\n", "Bob: ", "Al: ", "- "),
    *"\"'`*().?»²•😀\ud83d",
    *("[1]", "...", "e\u0301", "x" * 130, "雨。", "港口周五因暴风雨关闭港口周五因暴风雨。关闭港口周五\n"),
]


@pytest.mark.parametrize("seed", range(4))
def test_any_text_is_covered_once_and_keeps_its_sentences_when_tidied(seed):
    def letters(text):
        return "".join(unicodedata.normalize("NFC", text).replace("-", "").replace("\xad", "").split())

    rng = random.Random(seed)
    for _ in range(250):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 40)))
        found, tidied = sentences(text, rng.choice(["en", "de", "zh"])), read(text).sentences
        assert all(0 < len(each) <= lengths.LONGEST and each == each.strip() for each in found), text
        assert "".join("".join(found).split()) == "".join(text.split()), text
        assert all(tidied) and list(map(letters, tidied)) == list(map(letters, sentences(text))), text
