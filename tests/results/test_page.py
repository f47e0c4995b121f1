"""The web page and the notebook's fragment, in a real browser, and the same results on a terminal."""

import pytest

from faithsum_fast import Summary
from faithsum_fast.results.page import page_writer
from faithsum_fast.results.terminal import as_text
from faithsum_fast.text.sentences import split_sentences

SOURCE = "😀 A storm closed the harbour on Friday. Two ferries were cancelled.\nIt reopened on Sunday."
WRITTEN = "A storm closed the harbour. Nine ferries sank."


def result_of(document=SOURCE, summary=WRITTEN, sources=([0], [1, 2]), name="a", **more):
    spans = [list(span) for span in split_sentences(document)]
    citations = [{"span": list(s), "sources": own} for s, own in zip(split_sentences(summary), sources, strict=True)]
    return Summary(name, {"document": document}, {"model": "m"}, summary, spans=spans, citations=citations, **more)


def checked(name="a"):
    result = result_of(name=name)
    result.citations[0].update(support=0.98, missing=[])
    result.citations[1].update(support=0.299, missing=[[28, 32]])
    return result


@pytest.fixture
def page(browser):
    """Nothing on it may raise an error, break its policy or fetch anything."""
    page, problems = browser.new_page(offline=True), []
    for event in ("pageerror", "console"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request))
    yield page
    page.close()
    assert not problems


@pytest.fixture
def show(page, tmp_path):
    def show(*results):
        with page_writer(tmp_path / "page.html") as add:
            for result in results:
                add(result)
        page.goto((tmp_path / "page.html").as_uri())

    return show


def texts(page, selector):
    return page.locator(f"{selector}:visible").all_text_contents()


def test_choosing_a_sentence_lights_its_evidence(page, show):
    show(result_of())
    first, second = (
        ["0😀 A storm closed the harbour on Friday."],
        ["1Two ferries were cancelled.", "2It reopened on Sunday."],
    )
    colour = "each => getComputedStyle(each).backgroundColor"
    unlit = page.locator("#r1-1").evaluate(colour)
    assert texts(page, "[data-rank]") == first
    page.get_by_text("Nine ferries sank.").click()
    assert texts(page, "[data-rank]") == second and page.locator("#r1-1").evaluate(colour) != unlit
    page.keyboard.press("ArrowUp")
    assert texts(page, "[data-rank]") == first
    for _ in range(2):  # past the first sentence's link
        page.keyboard.press("Tab")
    assert texts(page, "[data-rank]") == second


def test_unsupported_sentences_stand_out(page, show):
    show(checked())
    assert texts(page, ".fs-flagged .fs-text") == ["Nine ferries sank."] and texts(page, ".fs-missing") == ["Nine"]
    assert texts(page, ".fs-unsupported") == ["unsupported 0.29"] and texts(page, ".fs-supported") == ["supported 0.98"]
    assert as_text(checked(), with_heading=False).splitlines()[3:6] == [
        "Nine ferries sank.",
        "  UNSUPPORTED 0.29; not in the document: Nine",
        "  [1] Two ferries were cancelled.",
    ]


@pytest.mark.parametrize(("support", "shown"), [(0.3, "unsure 0.30"), (0.499, "unsure 0.49"), (0.699, "unsure 0.69")])
def test_a_middling_sentence_is_unsure(page, show, support, shown):
    result = checked()
    result.citations[1].update(support=support, missing=[])
    show(result)
    assert texts(page, ".fs-doubted .fs-unsure") == [shown] and texts(page, ".fs-flag") == ["1 unsure"]
    assert not texts(page, ".fs-passed") and not texts(page, ".fs-flagged")
    assert f"  {shown}" in as_text(result, with_heading=False).splitlines()


def test_a_sentence_without_sources_says_so(page, show):
    result = result_of(sources=([0], []))
    show(result)
    assert texts(page, ".fs-links") == ["sources 0", "no source sentence found"]
    assert as_text(result, with_heading=False).splitlines()[2:] == [
        "Nine ferries sank.",
        "  (no source sentence found)",
    ]
    result.citations = None
    assert as_text(result, with_heading=False) == WRITTEN


def test_proms_copied_phrases_show_on_both_sides(page, show):
    show(result_of(copy_gates=[0.5]))
    assert texts(page, ".fs-text .fs-copied") == texts(page, ".fs-source .fs-copied") == ["A storm closed the harbour"]


def test_a_batch_can_be_paged_and_filtered(page, show):
    show(result_of(name="plain"), Summary("bad", {}, {}, error="the document is empty"), result_of(), checked("last"))
    assert texts(page, ".fs-id") == ["plain"]
    page.keyboard.press("ArrowRight")
    assert texts(page, ".fs-error") == ["Error: the document is empty"]
    page.get_by_label("Only flagged (2 of 4)").check()
    page.get_by_label("Next result").click()
    page.reload()
    assert texts(page, ".fs-id") == ["last"] and not texts(page, "#unfinished")


def test_evidence_deep_in_a_long_document_comes_into_view(page, show):
    show(result_of(" ".join(f"This is sentence number {n} of many." for n in range(15000)), sources=([3], [14000])))
    page.get_by_text("Nine ferries sank.").click()
    box, pane = (page.locator(selector).bounding_box() for selector in ("#r1-14000", ".fs-source"))
    assert pane["y"] <= box["y"] < min(pane["y"] + pane["height"], page.viewport_size["height"])


def test_all_text_stays_text(page, show):
    markup = "</script></style><img src=x onerror=alert(1)>&amp; \"'<!--"
    result = result_of(f"{markup} \x00\ud800", markup, [[0]], name=markup, warnings=[markup])
    result.settings["model"] = markup
    show(result, Summary(1, {}, {}, error=markup))
    assert texts(page, ".fs-text") == texts(page, ".fs-id") == texts(page, ".fs-settings") == [markup]
    assert texts(page, ".fs-source") == [f"0{markup} \\x00\\ud800"] and not page.locator("img").count()


def test_the_page_of_a_stopped_run_works_and_says_so(page, tmp_path):
    with pytest.raises(KeyboardInterrupt), page_writer(tmp_path / "page.html") as add:
        add(result_of())
        raise KeyboardInterrupt
    page.goto((tmp_path / "page.html").as_uri())
    assert "Incomplete" in texts(page, "#unfinished")[0] and len(texts(page, "[data-rank]")) == 1


def test_results_in_a_notebook_are_independent(page):
    page.set_content(result_of()._repr_html_() + result_of()._repr_html_())
    page.get_by_text("Nine ferries sank.").last.click()
    assert [each.locator("[data-rank]").count() for each in page.locator(".fs-result").all()] == [0, 2]


def test_sources_show_their_locations(page, show):
    result = result_of(locations=[{"page": 12}, {"time": 3725.5, "speaker": "<i>Chair"}, {}])
    show(result)
    assert texts(page, ".fs-link") == texts(page, ".fs-number") == ["0 p. 12", "1 1:02:05, <i>Chair", "2"]
    assert as_text(result, with_heading=False).splitlines()[3:] == [
        "  [1] (1:02:05, <i>Chair) Two ferries were cancelled.",
        "  [2] It reopened on Sunday.",
    ]


def test_a_question_and_the_headings_of_several_documents_show(page, show):
    source, locations = "<A>\nIt fell. It broke.\n\nB\nIt rose.", [{"document": name} for name in "aab"]
    result = result_of(source=source, locations=locations)
    result.spans, result.settings["question"] = [[4, 12], [13, 22], [26, 34]], "Who <b>fell?"
    show(result)
    assert [text.strip() for text in texts(page, ".fs-heading")] == ["<A>", "B"]
    assert texts(page, ".fs-question") == ["Question: Who <b>fell?"]
