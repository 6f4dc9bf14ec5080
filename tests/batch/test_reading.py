"""Input files as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from denoised.cli.batch.sink import Table
from denoised.cli.batch.source import Source
from denoised.cli.batch.work import Prompts
from denoised.cli.errors import CommandError
from denoised.cli.prompts import PromptForm

ROWS = [
    {"id": "007", "prompt": 'Zürich; "east", west\n東京'},
    {"id": "-2", "prompt": "a\tb | c"},
]


def table(delimiter=",", header=("id", "prompt"), above="", between=""):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    for cells in (header, *(row.values() for row in ROWS)):
        writer.writerow(cells)
        text.write(between)
    return above + text.getvalue()


def read(folder, name, content, given=None, encoding=None, column=None):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(Source(path, given, encoding, column).rows())


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", table()),
        ("a.csv", table(";")),
        ("A.CSV", table("|", header=(" id ", "PROMPT "))),
        ("a.tsv", table("\t")),
        ("a.txt", table("\t")),
        ("a.csv", table(";", above="sep=;\n")),
        ("a.csv", table(above="Prompt\nExported on Monday, by hand\n,\n")),
        ("a.csv", table(between="\n,\n  \n")),
        ("a.csv", table(header=("id", "prompt", "", ""))),
        ("a.JSONL", "\n\n".join(json.dumps(row).replace("prompt", "Prompt") for row in ROWS)),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, text, encoding, newline):
    rows = read(tmp_path, name, text.replace("\n", newline).encode(encoding))
    assert [(row.fields, row.fault) for row in rows] == [(row, None) for row in ROWS]


def test_plain_text_is_a_prompt_a_line_and_keeps_its_line_numbers(tmp_path):
    rows = read(tmp_path, "a.txt", '\ufeffWhy, "then"?\r\n \r\n  def f():\u2028x\r\n-')
    assert [(row.line, row.fields["prompt"]) for row in rows] == [
        (1, 'Why, "then"?'),
        (3, "  def f():\u2028x"),
        (4, "-"),
    ]


def test_a_single_column_keeps_its_commas(tmp_path):
    rows = read(tmp_path, "a.csv", 'Question\nOne, two; three\n"Four, five"\n', column="question")
    assert [row.fields for row in rows] == [
        {"question": "One, two; three"},
        {"question": "Four, five"},
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', "not CSV"),
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,"b"\n', "not CSV"),
        ("a.csv", "id,prompt\n1,a\n2,one, two\n3,b\n", "3 cells, but the header has 2"),
        ("a.csv", "id,prompt\n1,a\n2,caf\xe9\n3,b\n".encode("cp1252"), "0xE9.*--encoding"),
        ("a.jsonl", '\n"a"\n{"prompt": \n"b"', "not JSON"),
        ("a.jsonl", '\n"a"\n' + "[" * 100_000 + '\n"b"', "not JSON"),
        ("a.jsonl", '\n"a"\n17\n"b"', "should be a JSON object"),
        ("a.jsonl", '\n"a"\n{"prompt": "x", "Prompt": "y"}\n"b"', "mean the same"),
    ],
    ids=range(8),
)
def test_a_bad_row_costs_only_its_own_line(tmp_path, name, content, cause):
    first, bad, last = read(tmp_path, name, content)
    assert (first.fields["prompt"], bad.line, last.line, last.fields["prompt"]) == ("a", 3, 4, "b")
    assert pytest.RaisesExc(match=cause).matches(Exception(bad.fault))


def test_names_that_we_know_are_lowered_and_others_keep_their_case(tmp_path):
    messages = [{"Role": "SYSTEM", "Content": "User"}, {"role": "Critic", "content": "b"}]
    line = json.dumps({"Messages": messages, "URL": 1, "Max_Tokens": 3})
    (row,) = read(tmp_path, "a.jsonl", line)
    work = Prompts(PromptForm(), {}, None, None).work(row)
    sent = [{"role": "system", "content": "User"}, {"role": "Critic", "content": "b"}]
    assert (work.orders, work.ignored) == ([(sent, {})], ["Max_Tokens"])
    assert row.fields == {"messages": messages, "url": 1, "Max_Tokens": 3}
    (row,) = read(tmp_path, "a.jsonl", '{"Custom_ID": "a", "URL": "b", "Body": {}}')
    assert list(row.fields) == ["custom_id", "url", "body"]


def test_a_named_encoding_is_used(tmp_path):
    (row,) = read(tmp_path, "a.txt", "café €".encode("cp1252"), encoding="cp1252")
    assert row.fields == {"prompt": "café €"}


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.txt", "prompt\nWhy?\n", {}, "--format csv or --format text"),
        ("a.txt", "id,prompt\n1,Why?\n", {}, "--format csv or --format text"),
        ("a", '{"prompt": "Why?"}\n', {}, "--format jsonl or --format text"),
        ("a.csv", "id,question\n1,Why?\n", {}, "no header with a 'prompt' column"),
        ("a.csv", "Prompt,prompt\na,b\n", {}, "two columns for 'prompt'"),
        ("a.json", '[\n{"prompt": "Why?"}\n]', {}, "JSON array"),
        ("a.csv", b"PK\x03\x04", {}, "workbook"),
        ("a.txt", "Why?".encode("utf-16-le"), {}, "--encoding utf-16-le"),
        ("a.txt", "Why?".encode("utf-16")[:-1], {}, "not utf-16 text"),
        ("a.txt", "\n \n", {}, "is empty"),
        ("a.txt", "Why?", {"encoding": "klingon"}, "--encoding should name"),
        ("a.txt", "Why?", {"column": "q"}, "no --prompt-column"),
    ],
    ids=range(12),
)
def test_a_file_that_is_ambiguous_or_unreadable_is_refused(tmp_path, name, content, options, cause):
    with pytest.raises(CommandError, match=cause):
        read(tmp_path, name, content, **options)


@given(st.text("=+-@ \t\r\n;,\"'1a", max_size=6))
def test_text_in_a_table_is_kept_and_is_never_a_formula(text):
    line = Table(["text"], ",").encode({"text": text}).decode()
    ((cell,),) = csv.reader(io.StringIO(line, newline=""))
    assert cell in (text, f"'{text}")
    if cell.lstrip()[:1] in tuple("=+-@"):
        float(cell.replace(",", "."))
