"""Numbers by value, and citation marks."""

import json
import random
from pathlib import Path

import pytest

from faithsum_fast.checking.claims import Claim
from faithsum_fast.checking.mentions import Mentions
from faithsum_fast.checking.numbers import numbers_in
from faithsum_fast.text.sentences import Document


def cases(name):
    return [json.loads(line) for line in (Path(__file__).parent / f"cases/{name}.jsonl").read_bytes().splitlines()]


def missing(document, summary):
    numbers, names = Mentions(document).missing(Claim(summary, Document.split(document)).unmarked, lambda _: True)
    return [summary[start:end] for start, end in sorted(numbers + names)]


def test_the_cases():
    for name, expected in [
        ("number-spelling", [[], []]),
        ("number-missed", [["3 billion"], ["500"]]),
        ("summary-marks", [[]]),
    ]:
        assert [missing(row["document"], row["summary"]) for row in cases(name)] == expected


@pytest.mark.parametrize(
    "spellings",
    [
        [
            "2.5 million",
            "2,500,000",
            "£2.5m",
            "2.500.000",
            "two and a half million",
            "two point five million",
            "25,00,000",
        ],
        ["$3bn", "3 billion", "three billion", "3,000 million", "3-billion", "$3B"],
        ["half a million", "500k", "500 000", "five hundred thousand", "0.5 million", "5 lakh", "500, 000"],
        [
            "1,205",
            "one thousand two hundred and five",
            "a thousand two hundred five",
            "twelve hundred and five",
            "١٢٠٥",
        ],
        ["two dozen", "24", "twenty-four", "24th", "twenty-fourth", "24.0"],
        ["2.5", "two and a half", "two-and-a-half"],
        ["750,000", "three quarters of a million", "three-quarters of a million", ".75 million"],
        ["250,000", "a quarter of a million", "one quarter of a million"],
        ["2014-15", "2014/15", "2014 to 2015"],
        ["3.30pm", "3:30 p.m."],
        ["2 to 3 million", "2-3 million", "two million to three million"],
    ],
)
def test_spellings_of_one_value_are_equal(spellings):
    for spelling in spellings:
        assert not any(missing(f"it was {other} in all", f"it was {spelling} in all") for other in spellings), spelling
        assert missing("it was 77 in all", f"it was {spelling} in all")


@pytest.mark.parametrize(
    ("document", "summary", "lacks"),
    [
        ("3 million", "3", True),
        ("£46m", "46", True),
        ("a 46m well", "46 metres", False),
        ("3.5 points", "5 points", True),
        ("up .5 points", "5 points", True),
        ("It shut.5 left.", "5 left", False),
        ("two and a half years", "over two years", False),
        ("in 2014-15", "in 2016", True),
        ("two hundred and fifty", "fifty", True),
        ("between two hundred and three hundred", "200 or 300", False),
        ("on May 5, 200 came", "5,200", True),
        ("612,000", "about 600,000", False),
        ("612,000", "600,000", True),
        ("612,000", "nearly 600,000", True),
        ("117", "more than 100", False),
        ("97", "more than 100", True),
        ("in 2014", "around 2010", True),
    ],
)
def test_a_part_of_a_number_is_not_that_number_but_an_estimate_is(document, summary, lacks):
    assert bool(missing(document, summary)) == lacks


def test_any_jumble_of_number_words_is_read():
    words = "a and half quarter of point one two twenty first hundred dozen thousand million m bn 0 7 ,000 .5 over ſix"
    words, rng = [*words.split(), "fİve", "mıllıon", "9" * 5000], random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choice(words) + rng.choice([" ", " ", "-", "\n", ""]) for _ in range(6))
        assert all(value >= 0 for number in numbers_in(text) for value in number.values)


@pytest.mark.parametrize(
    "marked",
    [
        f"It shut{mark}."
        for mark in (" [3]", "[1][2]", " [1, 4-6]", "[^2]", " [p. 12]", " (Source 2)", "【3†a】", " [[1]](#a)")
    ]
    + ["It shut [ 3 ].", "It shut [Sources 1, 2].", "It shut [1 and 2].", "It shut<sup>3</sup>."]
    + ["It shut.[3]", "It shut.¹²", "[2] It shut."],
)
def test_a_citation_mark_is_no_claim(marked):
    assert Claim(marked, Document.split("A.")).statement == "It shut." and not missing("It shut.", marked)


def test_other_brackets_stay_and_offsets_hold():
    assert missing("It shut.", "It [1] shut in [2015] with (3) of 9 m².") == ["2015", "3", "9"]
    powers = "It is 10<sup>6</sup> km<sup>2</sup>."
    assert Claim(powers, Document.split("A.")).statement == powers
