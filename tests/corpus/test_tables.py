"""No row of a table or of JSON is misread in silence, and none vanishes unreported."""

import csv
import datetime
import io
import json
import os
import sys
import zipfile
from itertools import product

import openpyxl
import pytest

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.corpus import delimited, excel, json_rows
from faithsum_fast.corpus.reading import Input
from faithsum_fast.corpus.tables import DataSet
from faithsum_fast.corpus.writing import as_line, check_output
from faithsum_fast.methods.rows import Unreadable
from faithsum_fast.prom.passages import read_passages
from tests.support import SAMPLES

SAMPLE = [
    {"id": str(number), "document": json.loads(line)["document"][:900], "reference": "Café; “shut”, now."}
    for number, line in enumerate(SAMPLES.read_text("utf-8").splitlines()[:4])
]
SHUT = "A storm shut the port."
A, C = ({"id": name, "document": "A storm came. Ferries stopped."} for name in "ac")


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return shown(Input([str(tmp_path / name)], **options))

    return read


def shown(rows):
    return [row.error if isinstance(row, Unreadable) else row for row in rows]


def assert_rows(found, expected):
    """A text stands for an error that holds it."""
    assert len(found) == len(expected), found
    for row, wanted in zip(found, expected, strict=True):
        assert isinstance(row, str) and wanted in row if isinstance(wanted, str) else row == wanted, row


def table(rows=SAMPLE, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def json_lines(rows=SAMPLE, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def edited(book, old, new):
    with zipfile.ZipFile(io.BytesIO(book)) as before, zipfile.ZipFile(saved := io.BytesIO(), "w") as after:
        assert any(old in before.read(name) for name in before.namelist())
        for name in before.namelist():
            after.writestr(name, before.read(name).replace(old, new), zipfile.ZIP_DEFLATED)
    return saved.getvalue()


SAVED = {
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "hinted.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "bars.csv": table(delimiter="|"),
    "titled.csv": "Exported on May 3, 2024\nSource,Wikinews\n,,\n" + table(),
    "late.csv": "\n" * 40 + table(),
    "joined.csv": table(SAMPLE[:2]) + "\ufeff" + table([dict(reversed(row.items())) for row in SAMPLE[2:]]),
    "escaped.jsonl": json_lines(),
    "tight.jl": json_lines(ensure_ascii=False, separators=(",", ":")),
    "joined.ndjson": json_lines(SAMPLE[:2]) + "\n\ufeff" + json_lines(SAMPLE[2:]),
    "lines.json": json_lines(),
    "indented.json": json.dumps(SAMPLE, indent="\t", ensure_ascii=False),
    "joined.json": json.dumps(SAMPLE[:2]) + "\n\ufeff" + json.dumps(SAMPLE[2:]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_saved_again_gives_the_same_rows_or_asks_for_its_encoding(read, name):
    for line_end, tail in product(("\n", "\r\n", "\r"), ("", "\n", "\n\n \n")):
        text = (SAVED[name].rstrip("\n") + tail).replace("\n", line_end)
        assert read(name, text) == read(name, text.encode("utf-8-sig")) == SAMPLE
        for encoding in ("utf-16", "utf-16-be", "utf-32", "gb18030"):
            assert read(name, text.encode(encoding), encoding=encoding) == SAMPLE
            found = read(name, text.encode(encoding))
            errors = [row for row in found if row not in SAMPLE]
            assert found == SAMPLE or (all(isinstance(row, str) for row in errors) and "--encoding" in errors[0])


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (
            "id,type,body\n1,article,A storm closed the harbour on Friday.\n2,article,It rained.\n",
            "`id`, `type`, `body`",
        ),
        ("type;body\narticle;Storm\nopinion;Rain\n", "`type`, `body`"),
        (",type,body\n0,text,Storm\n", "`type`, `body`"),
        ("id, type, body\n1, article, Storm\n", "`id`, `type`, `body`"),
        ("type,body\narticle,Storm, then rain\n", "`type`, `body`"),
        ('id,body\n1,"The law says:\nArticle\nAll are equal."\n', "`id`, `body`"),
        ("Article\nid,body\n1,A storm came.\n", "`id`, `body`"),
        ("1,article,A storm closed the harbour on Friday.\n2,opinion,It rained.\n", "`1`, `article`"),
    ],
)
def test_a_data_row_is_not_taken_for_the_header(read, content, columns):
    (error,) = read("a.csv", content)
    assert f"Its columns seem to be {columns}" in error and "--document-column" in error


@pytest.mark.parametrize(
    ("content", "column", "row"),
    [
        ("id,type,body\n1,article,Storm\n", "body", {"id": "1", "type": "article", "body": "Storm"}),
        ("text\nRead the article, text, and more\n", None, {"text": "Read the article, text, and more"}),
        ("text\nHello, world\n", None, {"text": "Hello, world"}),
        ("text\nYes|No\n", None, {"text": "Yes|No"}),
        (",text\na,Storm\n", None, {"column 1": "a", "text": "Storm"}),
        ("Article, revised\ntitle,text\nA,Storm\n", None, {"title": "A", "text": "Storm"}),
        ('"First\nname",text\nAl,Storm\n', None, {"First\nname": "Al", "text": "Storm"}),
        ("Exported,2024-05-03\nname,text\nAl,A storm shut the port.\n", None, {"name": "Al", "text": SHUT}),
        ("Day when it was sent,text\n1,A storm shut the port.\n", None, {"Day when it was sent": "1", "text": SHUT}),
        ("2020,text\n1,Storm\n", None, {"2020": "1", "text": "Storm"}),
        ("Say what you saw there.,text\nA,B\n", "text", {"Say what you saw there.": "A", "text": "B"}),
    ],
)
def test_the_real_header_is_found(read, content, column, row):
    assert read("a.csv", content, columns={"document": column} if column else {}) == [row]


def test_what_stands_above_the_header_is_reported_once(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("Storms\n\nid,text\n1,It rained.\n")
    source = Input([str(tmp_path)])
    assert source.count() == len(list(source)) == caplog.text.count("line 3 is taken as the header") == 1


def test_a_title_that_could_be_a_header_is_reported_too(read, caplog):
    assert read("a.csv", "Text\nArticle|Year\nIt rained.|2020\n") == [{"Article": "It rained.", "Year": "2020"}]
    assert "line 2 is taken as the header" in caplog.text


QUOTED = 'id,document\n1,A storm.\n2,"We will win said the coach.\n3,The council met.\n4,A bridge opened.\n'
STORM, COUNCIL, BRIDGE = (
    {"id": name, "document": text}
    for name, text in (("1", "A storm."), ("3", "The council met."), ("4", "A bridge opened."))
)


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("", ["line 3: a cell that starts with a quote", COUNCIL, BRIDGE]),
        ('5,"One,\ntwo."\n', ["line 3: a cell", COUNCIL, BRIDGE, {"id": "5", "document": "One,\ntwo."}]),
        ("and more\n", ["lines 3 to 6 could not be read"]),
        ('and "more\nthen, at last\nthe,end"\n1,A storm.\n', ["lines 3 to 6", "line 7: this seems", "line 8", STORM]),
    ],
)
def test_a_stray_quote_costs_its_own_row_or_names_the_lines(read, rest, expected):
    assert_rows(read("a.csv", QUOTED + rest), [STORM, *expected])


def test_a_quote_that_closes_rows_later_is_warned_of(read, caplog):
    assert read("a.csv", table()) == SAMPLE and not caplog.text
    assert [row["id"] for row in read("a.csv", QUOTED + '5,The pipe is 12"\n6,Traffic fell.\n')] == ["1", "2", "6"]
    assert "lines 3 to 6 are read as one row" in caplog.text


@pytest.mark.parametrize("line", ['It cost 1,000 and ""more"".\n', "One long line, "])
def test_a_cell_past_the_limit_is_one_error(read, monkeypatch, line):
    monkeypatch.setattr(delimited, "LONGEST_ROW", 1000)
    found = read("a.csv", f'id,document\n1,A storm.\n2,"{line * 200}"\n3,The council met.\n4,A,B\n')
    last = 3 + 200 * line.count("\n")
    assert_rows(found, [STORM, f"{last}: the row has over", COUNCIL, f"line {last + 2}:"])


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("9" * 5000, "a number of over 4,300 digits"),
        ("[" * 5000 + "]" * 5000, "nested more than 100 deep"),
        ('{"a":' * 100 + "1" + "}" * 100, "nested more than 100 deep"),
        ("[1e999, -1e9999999999999999999, NaN, -Infinity, 0.1]", {"x": [None, None, None, None, 0.1]}),
        (r'"bad \ud800 text"', {"x": "bad \ud800 text"}),
        (r'"],\"{\\"', {"x": '],"{\\'}),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_an_odd_value_costs_at_most_its_row(read, name, value, expected):
    items = [json.dumps(A), f'{{"x": {value}}}', json.dumps(C)]
    assert_rows(read(name, "\n".join(items) if name == "a.jsonl" else f"[{','.join(items)}]"), [A, expected, C])


def test_a_lone_surrogate_in_json_fails_its_row(read, llama, tokenizer):
    rows = read("a.json", r'[{"document": "bad \ud800 text. More."}]')
    (result,) = Summarizer(llama, tokenizer).summarize(rows, "plain", max_new_tokens=1)
    assert "surrogate" in result.error


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (',\n"He said "no" to it", "More."]', "line 2). Nothing from item 2 on was read"),
        (',\n\n{"document": "Cut', "line 3). Nothing from item 2 on was read"),
        ("", "its list is never closed"),
        (', "' + "a" * 2000, "which is the limit"),
    ],
)
def test_broken_json_says_where_reading_ended(read, monkeypatch, rest, message):
    monkeypatch.setattr(json_rows, "BLOCK", 7)
    monkeypatch.setattr(json_rows, "LONGEST_ROW", 1000)
    assert_rows(read("a.json", f"[{json.dumps(A)}{rest}"), [A, message])


def test_every_line_written_is_json():
    assert as_line({"scores": [float("nan"), float("-inf"), 0.5]}) == '{"scores": [null, null, 0.5]}\n'


@pytest.mark.parametrize("text", [json_lines(), "\ufeff\n" + json.dumps(SAMPLE), json_lines(indent=1)], ids=len)
def test_json_is_known_without_an_ending(read, monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert shown(Input([])) == read("export", text) == SAMPLE
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(text.encode())
        assert shown(Input([f"/dev/fd/{reading}"])) == SAMPLE
    assert len(read("a.txt", text)) == len(read("export", text, input_format="text")) == 1


def test_a_table_that_is_read_as_a_text_is_warned_of(read, caplog):
    assert (
        read("a.txt", "Article, by Al\nIt rained.") and read("a.txt", table(), input_format="text") and not caplog.text
    )
    assert len(read("a.txt", table(delimiter="\t"))) == 1 and "add --input-format csv" in caplog.text


def test_a_named_column_may_hold_sentences(llama, tokenizer):
    summarizer, sentences = Summarizer(llama, tokenizer), ["We coat gears. With graphite.", "Wear falls by half."]
    result = summarizer.summarize({"paper": sentences}, document_column="paper", max_new_tokens=2)
    assert result.token_ids == summarizer.summarize({"sentences": sentences}, max_new_tokens=2).token_ids
    assert [result.sentence(index) for index in range(len(result.spans))] == sentences


def test_parquet_of_bytes_and_of_impossible_dates(read):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    for column, expected in [(["Café.".encode()], {"text": "Café."}), (arrow.array([2**30], "date32"), "cannot read")]:
        parquet.write_table(arrow.table({"text": column}), saved := io.BytesIO())
        assert_rows(read("a.parquet", saved.getvalue()), [expected])


CELLS = [list(SAMPLE[0]), *([int(row["id"]), row["document"], row["reference"]] for row in SAMPLE)]


def test_a_workbook_gives_the_rows_of_its_csv(read, tmp_path, monkeypatch, caplog):
    book = workbook(notes=[["Made in May"]], one=[["Storms"], [], *CELLS[:3]], two=CELLS[:1] + CELLS[3:], hidden=CELLS)
    assert read("a.xlsx", book) == SAMPLE
    assert all(words in caplog.text for words in ("'notes' is not read", "hidden sheet", "line 3 is taken"))
    (tmp_path / "~$a.xlsx").write_text("Excel's lock")
    assert shown(Input([str(tmp_path)])) == SAMPLE
    assert read("a.xlsx", edited(workbook(one=CELLS), b'"A1:C5"', b'"A1:A2"')) == SAMPLE  # a wrong stated size
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(type("Pipe", (io.BytesIO,), {"seekable": lambda _: False})(book))
    )
    assert shown(Input([], "excel")) == SAMPLE


def test_cells_of_every_type(read):
    cells = ["One_x000D_\ntwo", datetime.datetime(2020, 1, 2), True, 2.5, None, "note"]
    row = {"text": "One\ntwo", "day": "2020-01-02", "ok": "TRUE", "sum": "2.5", "none": "", "column 6": "note"}
    found = read("a.xlsx", workbook(one=[list(row)[:5], cells, ["#N/A"]]))
    assert_rows(found, [row, "sheet 'one', row 3: its formula gave #N/A"])


def test_workbooks_that_are_refused(read, monkeypatch):
    book = workbook(one=CELLS)
    lookalike = workbook(one=[["id", "type", "body"], [1, "article", "Storm"]])
    assert_rows(read("a.xlsx", lookalike), ["Its columns seem to be `id`, `type`, `body`"])
    assert_rows(read("a.xlsx", book[:-100]), ["it is damaged"])
    entity = edited(book, b"<worksheet", b'<!DOCTYPE a [<!ENTITY b "c">]><worksheet')
    assert_rows(read("a.xlsx", entity), ["it is damaged"])
    monkeypatch.setattr(excel, "MOST_ROWS", 3)
    assert "has over 3 rows" in read("a.xlsx", book)[-1]
    monkeypatch.setattr(excel, "MOST_BYTES", 10**6)
    assert_rows(read("a.xlsx", edited(book, b"<sheetData>", b"<sheetData>" + b" " * 10**6)), ["unpacks to over 1 MB"])


def test_a_table_of_columns_is_not_one_document(llama, tokenizer):
    with pytest.raises(FaithsumError, match="a table's columns, not one row"):
        Summarizer(llama, tokenizer).summarize({"id": [1, 2], "article": [SHUT, SHUT]})


def test_a_data_sets_files_count_as_input(tmp_path):
    (tmp_path / "train.jsonl").write_text(as_line(A))
    with pytest.raises(FaithsumError, match="also an input"):
        check_output(tmp_path / "train.jsonl", Input([], dataset=DataSet(str(tmp_path))).all_files, overwrite=True)


def test_passages_are_not_read_with_their_markup(tmp_path):
    (tmp_path / "a.txt").write_text("<html><body><p>It fell.</p></body></html>")
    (tmp_path / "b.rtf").write_text(r"{\rtf1 It fell.}")
    page, refused = read_passages(Input([str(tmp_path / "a.txt"), str(tmp_path / "b.rtf")]), by_line=False)
    assert page == ["It fell."] and "an RTF file" in str(refused)


def test_a_cell_that_says_question_does_not_make_its_row_a_header(read):
    rows = f"id,kind,source,body\n1,question,article,{SHUT}\n"
    assert_rows(read("a.csv", rows), ["no header names"])
