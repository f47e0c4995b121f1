import random

import pytest

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.formats import limits
from tests.formats.support import PICTURE, line, lines, located, pdf, sentences, wrapped
from tests.support import tiny_model

WORDS = "the harbour council voted on new ferry routes after one long storm closed every northern pier".split()  # noqa: SIM905


def test_a_sentence_may_cross_a_page_with_its_header_number_and_note(read):
    first = lines(["The pool closed on Monday. The council said", "that the repairs to the roof and floor will"])
    second = lines(["take six weeks. Members get a refund."])
    note = line("1 By a vote of five to two.", 700, size=8)
    pages = [line("Annual report", 50) + body + line(str(n), 750, 300) for n, body in [(1, first + note), (2, second)]]
    assert located(read("a.pdf", pdf(pages))) == [
        ("The pool closed on Monday.", {"page": 1}),
        ("The council said that the repairs to the roof and floor will take six weeks.", {"page": 1}),
        ("Members get a refund.", {"page": 2}),
        ("1 By a vote of five to two.", {"page": 1}),
    ]


@pytest.mark.parametrize("seed", range(6))
def test_random_reports_give_their_sentences_and_pages(read, seed):
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choices(WORDS, k=rng.randint(4, 25))).capitalize() + "."

    paragraphs = [[sentence() for _ in range(rng.randint(1, 5))] for _ in range(40)]
    columns, rows = 1 + seed % 2, rng.randint(15, 30)
    every = wrapped(map(" ".join, paragraphs), 72 // columns)
    blocks = [every[start : start + rows] for start in range(0, len(every), rows)]
    pages, page_of_word = [], []
    for number, start in enumerate(range(0, len(blocks), columns), 1):
        own = blocks[start : start + columns]
        header = f"Harbour review | {number + 40}" if number % 2 else f"{number + 40} | Town council"
        body = "".join(lines(block, x=72 + 250 * index) for index, block in enumerate(own))
        pages.append(line(header, 50) + body + line(f"Page {number} of 99", 750))
        page_of_word += [number for block in own for text in block for _ in text.split()]
    expected, words = [], 0
    for each in (each for paragraph in paragraphs for each in paragraph):
        expected.append((each, {"page": page_of_word[words]}))
        words += len(each.split())
    assert located(read("a.pdf", pdf(pages))) == expected


def test_headings_lists_hyphens_and_note_marks(read):
    body = [
        "The ferry from the islands to Ed-",
        "inburgh is a reliable and a well-",
        "known route.",
        "• first stop",
        "• last stop",
    ]
    marked = line("It carried 40", 200) + line("2", 196, 150, 7) + line("cars.", 200, 160)
    text = read("a.pdf", pdf([line("Routes", 70, size=16) + lines(body) + marked]))
    assert text.split("\n\n") == [
        "Routes",
        "The ferry from the islands to Edinburgh is a reliable and a well-known route.",
        "• first stop",
        "• last stop",
        "It carried 40² cars.",
    ]


def test_lines_of_the_body_that_look_alike_are_no_headers(read):
    texts = [[f"Sales rose in region {n}.", "Costs were level.", f"Staff numbered {n}0."] for n in range(1, 7)]
    assert sentences(read("a.pdf", pdf([lines(page, y=60) for page in texts]))) == [t for page in texts for t in page]


def test_a_page_that_is_stored_on_its_side(read):
    drawn = "0 1 -1 0 792 0 cm " + lines(["The pool closed on Monday and will", "open in June."], y=300)
    assert read("a.pdf", pdf([drawn], page_keys="/Rotate 90")) == "The pool closed on Monday and will open in June."


def test_pages_that_are_pictures_are_named(read):
    text = read("a.pdf", pdf([line("It fell.", 300), PICTURE, line("Many fled.", 300)]))
    assert located(text) == [("It fell.", {"page": 1}), ("Many fled.", {"page": 3})]
    assert text.warnings == ["these pages are pictures with no text, and were not read: 2"]


def test_the_warning_outlasts_reading_in_parts(tokenizer, tmp_path):
    page = lines([f"The harbour closed for {count} days after the storm." for count in range(40)])
    (tmp_path / "a.pdf").write_bytes(pdf([page, PICTURE]))
    summarizer = Summarizer(tiny_model("llama", max_position_embeddings=512), tokenizer)
    result = summarizer.summarize(tmp_path / "a.pdf", "plain", max_new_tokens=2, citations=False)
    assert result.parts and result.warnings[0].endswith("were not read: 2")


PASSWORD = f"/Encrypt <</Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}>>> /ID [<01> <01>]"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pdf([PICTURE]), "a scanned PDF"),
        (pdf([PICTURE + line(f"Scanned copy, page {n}", 770) for n in range(1, 5)]), "a scanned PDF"),
        (pdf([PICTURE + line("Scanned with a phone", 770)]), "a scanned PDF"),
        (pdf([""]), "a PDF with no text"),
        (pdf([line("It fell.", 100)], PASSWORD), "an encrypted PDF"),
        (pdf([line("It fell.", 100)])[:60], "a damaged PDF"),
        (b"It fell.", "or no PDF at all"),
        (pdf([""] * (limits.MOST_PAGES + 1)), "2,001 pages, and the limit is 2,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(read, content, message):
    with pytest.raises(FaithsumError, match=message):
        read("a.pdf", content)
