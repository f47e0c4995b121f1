"""The server's page, in a real browser."""

import json

import pytest
from playwright.sync_api import expect

from faithsum_fast.server.config import Access
from tests.server.support import is_idle, paused, serving, until
from tests.server.test_summaries import PDF
from tests.support import DOCUMENTS

DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""

expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser):
    """Nothing on it may raise an error, break its policy or call another host."""
    context, problems = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: "Failed to load resource" in message.text or problems.append(message))
    page.on("request", lambda request: "//127.0.0.1:" in request.url or problems.append(request))
    yield page
    context.close()
    assert not problems


def test_a_dropped_pdf_is_summarised_cited_copied_and_saved(server, page):
    page.goto(server.url)
    expect(page.get_by_role("status")).to_contain_text("No summary yet")
    page.evaluate(DROP, ["storm.pdf", list(PDF)])
    page.get_by_label("Length").select_option("1")
    page.get_by_role("button", name="Summarise").click()
    expect(page.locator('.fs-sentence[data-rank="0"]')).to_contain_text("p. ")
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download JSON").click()
    row = json.loads(saved.value.path().read_text("utf-8"))
    assert (row["id"], row["settings"]["max_sentences"]) == ("storm.pdf", 1)
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("status")).to_contain_text("copied")
    assert page.evaluate("navigator.clipboard.readText()") == row["summary"]
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download page").click()
    assert "Two ferries were cancelled." in saved.value.path().read_text("utf-8")


def test_by_keyboard_at_a_phones_width_and_text_stays_text(server, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(server.url)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("nothing to summarise")
    page.evaluate(DROP, ["<b>" + "long" * 30 + ".txt", list(b"A file.")])
    page.get_by_label("Text", exact=True).focus()
    page.keyboard.insert_text(f"<img src=x onerror=alert(1)> came first. {DOCUMENTS[0]}")
    for _ in range(6):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".fs-claim").first).to_be_focused()
    expect(page.locator(".fs-source")).to_contain_text("<img src=x")
    assert page.locator("main img, #files b").count() == 0 and page.get_by_role("alert").is_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_summary_is_seen_arriving_and_can_be_stopped(server, page):
    page.goto(server.url)
    page.get_by_label("Text", exact=True).fill(DOCUMENTS[0])
    page.get_by_label("Method").select_option("plain")
    with paused(server) as steps:
        page.get_by_role("button", name="Summarise").click()
        expect(page.get_by_role("status")).to_contain_text("Reading")
        steps.release(8)
        expect(page.locator("#growing")).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("status")).to_contain_text("unfinished")
        until(lambda: not server.service._handles)
    until(lambda: is_idle(server))


def test_waiting_and_errors_are_put_in_words(model_folder, page):
    with serving(model_folder, Access("secret"), load=False) as server:
        page.goto(server.url)
        page.locator("#picker").set_input_files({"name": "a.pdf", "mimeType": "application/pdf", "buffer": PDF[:99]})
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("needs its API key")
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("Waiting for the model")
        server.start()
        expect(page.get_by_role("alert")).to_contain_text("Cannot read a.pdf")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
