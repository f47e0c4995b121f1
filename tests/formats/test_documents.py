"""Word, HTML, subtitles, compressed files, and the kinds that are refused."""

import bz2
import gzip
import io
import lzma
import zipfile

import pytest

from faithsum_fast import FaithsumError
from faithsum_fast.formats import limits
from tests.formats.support import FILES, line, located, pdf, sentences

POOL = ["The pool closed on Monday.", "Repairs take six weeks.", "Members get a refund."]
PAGE, SRT, WORD = ((FILES / name).read_bytes() for name in ("html.html", "subtitles.srt", "harbour.docx"))


def zipped(**parts):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return data.getvalue()


def test_word_gives_its_body_with_changes_accepted_and_then_its_notes(read):
    assert read("a.docx", WORD).split("\n\n") == [
        "Harbour report",
        "The café was closed on Monday.[1] Repairs cost <£5,000 & take six weeks.",
        "North Quay\nGate Two",
        "Members get a refund.",
        "Roof\t3,000\nFloor\t1,500",
        "1. It had opened in May.",
    ]


def test_a_web_page_gives_its_text(read):
    assert sentences(read("a.html", PAGE)) == POOL


ARTICLE = """<h1>Pool shuts</h1><p>It closed on <time>Monday</time>, <b>un</b>expectedly,
  said the <a href=a>mayor</a> &amp; <a href=b>clerk</a>.<p hidden>Hidden.<p style="display: none">Hidden.
<ul><li>New roof<li>New floor</ul><section id=related-work><p>Some 40<sup>2</sup> shut too.</section>"""


@pytest.mark.parametrize(
    "page",
    [
        "<header>The Daily</header><nav><a href=a>Home</a></nav>{}<aside>Read more.</aside><footer>© Us.</footer>",
        "<div>We use cookies.</div><main>{}<div id=comments>Well said.</div></main><div>Write to us.</div>",
        "<div><a href=a>Home</a> | <a href=b>Sport</a></div><div class='page sidebar'>{}</div><p class=footer>Us.",
        "<form><ul><li><a href=a>Home</a><li><a href=b>Sport</a><ul><li><a href=c>Golf</a><li><a href=d>Judo</a>"
        "</ul></ul>{}<script>a = '<p>No.'</script></form>",
    ],
)
def test_what_is_around_the_main_text_is_left_out(read, page):
    assert sentences(read("a.htm", page.format(ARTICLE))) == [
        "Pool shuts",
        "It closed on Monday, unexpectedly, said the mayor & clerk.",
        "• New roof",
        "• New floor",
        "Some 40² shut too.",
    ]


def test_a_collapsed_section_is_read(read):
    page = "<p>It fell.</p><div hidden=until-found><p>Many fled.</p></div><p hidden>Loading.</p>"
    assert sentences(read("a.html", page)) == ["It fell.", "Many fled."]


def test_a_page_with_many_links(read):
    text = read("a.html", "<p>It <a href=a>fell</a>.<sup>1</sup><button>Share</button>" * 5000)
    assert text.split("\n\n") == ["It fell.¹"] * 5000


CAFE = "The café’s roof cost €5."
FORMS = {
    "a.txt": f"{CAFE}\n",
    "a.html": "<!DOCTYPE html>\n<meta charset=utf-8>\n<p>" + CAFE.replace(" ", "\n", 1),
    "b.html": f"<html>\n<meta charset=windows-1252>\n<p>{CAFE}",
    "a.srt": f"1\n00:00:01,000 --> 00:00:02,000\n{CAFE}\n",
    "a.vtt": f"WEBVTT\n\n00:01.000 --> 00:02.000\n{CAFE}\n",
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(read, name, line_end):
    text = FORMS[name].replace("\n", line_end)
    marked = [f"\ufeff{text}".encode(each) for each in ("utf-8", "utf-16-le", "utf-16-be")]
    for content in [text, *marked]:
        assert sentences(read(name, content)) == sentences(read("no ending", content)) == [CAFE]
    for encoding in ["utf-16-le", *["cp1252"] * (name != "b.html")]:
        with pytest.raises(FaithsumError, match="--encoding"):
            read(name, text.encode(encoding))


@pytest.mark.parametrize(
    ("opening", "encoding", "text"),
    [
        ('<meta http-equiv="Content-Type" content="text/html; charset=ISO-8859-1">', "cp1252", CAFE),
        ('<?xml version="1.0" encoding="koi8-r"?><html>', "koi8-r", "Бассейн закрыт."),
        ("<meta charset=Shift_JIS>", "shift_jis", "港は閉鎖された。"),
        ("<meta charset=iso-2022-jp>", "iso-2022-jp", "港は閉鎖された。"),
    ],
)
def test_a_web_page_may_declare_its_encoding(read, opening, encoding, text):
    assert read("a.html", f"{opening}<p>{text}".encode(encoding)) == text


def test_subtitles_give_sentences_with_their_times(read):
    expected = [
        ("The ferry will not sail until the storm has passed.", {"time": 1.0}),
        ("Tickets can be refunded at the harbour office.", {"time": 3.6}),
        ("Two sailings were cancelled.", {"time": 12.0}),
    ]
    styled = SRT.replace(b"Two", b'{\\an8}<font color="red"><i>Two</i></font>')
    for name, content in [("a.srt", SRT), ("a.srt", styled), ("a.vtt", b"WEBVTT\n\n" + SRT.replace(b",", b"."))]:
        assert located(text := read(name, content)) == expected and not text.warnings


def cues(*texts):
    timed = (f"cue-{n}\n01:00:{n:02}.000 --> 01:00:{n + 1:02}.000 line:0\n{text}" for n, text in enumerate(texts))
    return "\n\n".join(["WEBVTT", "STYLE\n::cue { color: red }", *timed, "NOTE Not spoken."])


@pytest.mark.parametrize("form", ["<v {}>{}</v>", "{}: {}"])
def test_speakers_by_their_tags_or_their_names(read, form):
    spoken = [("Chair", "Is the R&amp;D"), ("Chair", "plan ready? We vote."), ("Clerk", "It is."), ("Chair", "Good.")]
    assert located(read("a.vtt", cues(*(form.format(*each) for each in spoken)))) == [
        ("Chair: Is the R&D plan ready?", {"time": 3600.0, "speaker": "Chair"}),
        ("We vote.", {"time": 3601.0, "speaker": "Chair"}),
        ("Clerk: It is.", {"time": 3602.0, "speaker": "Clerk"}),
        ("Chair: Good.", {"time": 3603.0, "speaker": "Chair"}),
    ]


def test_rolling_captions_are_read_once(read):
    rolling = cues(
        "the ferry<01:00:00.500><c> will</c>", "the ferry will", "the ferry will\nnot sail", "not sail\ntoday"
    )
    assert read("a.vtt", rolling) == "the ferry will not sail today"


def test_a_cue_with_broken_times_is_reported(read):
    text = read("a.vtt", cues("It fell.", "Many fled.").replace("01:00:02.000", "soon"))
    assert text == "It fell." and "1 of its 2 cues" in text.warnings[0]


@pytest.mark.parametrize(("ending", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(read, ending, module):
    plain = " ".join(POOL)
    for name, content in {"txt": plain.encode(), "html": PAGE, "pdf": pdf([line(plain, 300, size=8)])}.items():
        packed = module.compress(content)
        assert sentences(read(f"a.{name}.{ending}", packed)) == sentences(read("no ending", packed)) == POOL
        with pytest.raises(FaithsumError, match="damaged or cut short"):
            read(f"a.{name}.{ending}", packed[:-12])


def test_a_file_is_read_as_what_it_is(read):
    assert read("a.txt", WORD) == read("a.docx", WORD) and sentences(read("a.pdf", PAGE)) == POOL
    assert read("a.docx", pdf([line("It fell.", 300)])) == "It fell."
    for prose in ("BMW sold more.", "MZ is a code.", "GIFs are images.", "%PDF is its mark.", "<b>Bold</b> is a tag."):
        assert read("a.txt", prose) == prose


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.rtf", r"{\rtf1\ansi It fell.}", "an RTF file"),
        ("a.doc", r"{\rtf1\ansi It fell.}", "an RTF file"),
        ("a.eml", "Received: by a\r\n\tfor b\r\nSubject: Storm\r\nMime-Version: 1.0\r\n\r\nSXQgZmVsbC4=", "an email"),
        ("a.xml", '<?xml version="1.0"?><a>It fell.</a>', "an XML file"),
        ("a.doc", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), "an old Office file"),
        ("a.docx", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), "an encrypted Office file"),
        ("a.txt", b"\x89PNG\r\n\x1a\n" + bytes(40), r"an image \(PNG\)"),
        ("a.mp3", b"ID3\x04" + bytes(40), "a sound recording"),
        ("a.zip", zipped(a="It fell."), r"an archive \(ZIP\)"),
        ("a.docx", zipped(a="It fell."), "valid .docx"),
        ("a.docx", WORD[:3000], "damaged, or not the word file"),
        ("a.html", "<div id=app></div><script>load()</script>", "a web page with no text"),
        ("a.srt", "It fell.", "no subtitles"),
        ("a.csv", "text\nIt fell.", "it holds rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(read, name, content, message):
    with pytest.raises(FaithsumError, match=f"cannot read .*{name}: .*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("limit", "name", "content"),
    [
        ("MOST_CHARACTERS", "a.txt.gz", gzip.compress(b"a" * 99)),
        ("MOST_CHARACTERS", "a.html", PAGE),
        ("MOST_CHARACTERS", "a.pdf", pdf([line("a" * 51, 300)])),
        ("MOST_MARKUP_BYTES", "a.html", PAGE),
        ("MOST_MARKUP_BYTES", "a.srt", SRT),
        ("MOST_FILE_BYTES", "a.pdf", pdf([""])),
        ("MOST_WORD_BYTES", "a.docx", WORD),
        ("FREE_BYTES", "a.txt.gz", gzip.compress(b"a" * 10**6)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits(read, monkeypatch, limit, name, content):
    monkeypatch.setattr(limits, limit, 50)
    with pytest.raises(FaithsumError, match="which is the limit"):
        read(name, content)
