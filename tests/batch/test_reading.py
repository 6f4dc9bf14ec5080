"""Input files as people save them."""

import csv
import datetime
import gzip
import io
import json
import sys
import tracemalloc
import zipfile
from decimal import Decimal
from xml.sax.saxutils import escape

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from denoised.batch.options import BatchError, PromptOptions, ReadOptions
from denoised.batch.requests import PromptReader
from denoised.batch.rows import CsvWriter, JsonlWriter
from denoised.batch.source import Source
from denoised.gateway.openai.protocol import read_messages
from denoised.runtime.extras import MissingExtra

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


def workbook(merged="", **sheets):
    """The least that is an .xlsx file. A sheet is a list of rows, and None is an empty cell."""
    space = "http://schemas.openxmlformats.org"
    kind = f"{space}/officeDocument/2006/relationships"

    def cell(place, value):
        if isinstance(value, str):
            return f'<c r="{place}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
        return "" if value is None else f'<c r="{place}"><v>{value}</v></c>'

    def relations(**targets):
        links = (
            f'<Relationship Id="{name}" Type="{kind}/{what}" Target="{target}"/>'
            for name, (what, target) in targets.items()
        )
        return f"<Relationships>{''.join(links)}</Relationships>"

    spans = merged and f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>'
    listing = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    parts = {
        "_rels/.rels": relations(book=("officeDocument", "xl/workbook.xml")),
        "xl/workbook.xml": f'<workbook xmlns:r="{kind}"><sheets>{listing}</sheets></workbook>',
        "xl/_rels/workbook.xml.rels": relations(
            **{name: ("worksheet", f"worksheets/{name}.xml") for name in sheets}
        ),
    }
    for name, rows in sheets.items():
        body = "".join(
            f"<row>{''.join(cell(f'{chr(65 + i)}{n}', value) for i, value in enumerate(row))}</row>"
            for n, row in enumerate(rows, 1)
        )
        parts[f"xl/worksheets/{name}.xml"] = (
            f"<worksheet><sheetData>{body}</sheetData>{spans}</worksheet>"
        )
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return data.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


def source(folder, name, content, **flags):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Source(path, ReadOptions(**flags))


def read(*arguments, **flags):
    return list(source(*arguments, **flags).rows())


def work(folder, line, name="a.jsonl", **flags):
    """What the one row of this file asks for."""
    opened = source(folder, name, json.dumps(line) if isinstance(line, dict) else line, **flags)
    kept = flags.get("keep_column", ())
    (row,) = opened.rows()
    reader = PromptReader(
        PromptOptions(), {}, read_messages, opened.prompt_column, opened.template, kept
    )
    return reader.request(row)


def said(text, role="user"):
    return {"role": role, "content": text}


def sent(work):
    assert work.fault is None
    ((messages, _),) = work.jobs
    return [{name: value for name, value in one.items() if value is not None} for one in messages]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", table()),
        ("a.csv", table(";")),
        ("A.CSV", table("|", header=(" id ", "PROMPT "))),
        ("a.tsv", table("\t")),
        ("a.csv.GZ", table()),
        ("a.csv", table(";", above="sep=;\n")),
        ("a.csv", table(above="Prompts\nExported on Monday, by hand\n,\n")),
        ("a.csv", table(between="\n,\n  \n")),
        ("a.csv", table(header=("id", "prompt", "", ""))),
        ("a.JSONL", "\n\n".join(json.dumps(row).replace("prompt", "Prompt") for row in ROWS)),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps(ROWS)),
        ("a.json.gz", "\n" + json.dumps(ROWS, indent=2)),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, text, encoding, newline):
    data = text.replace("\n", newline).encode(encoding)
    rows = read(tmp_path, name, gzip.compress(data) if name.lower().endswith(".gz") else data)
    assert [(row.fields, row.fault) for row in rows] == [(row, None) for row in ROWS]


def test_plain_text_is_a_prompt_a_line_and_keeps_its_line_numbers(tmp_path):
    rows = read(tmp_path, "a.txt", '\ufeffWhy, "then"?\r\n \r\n  def f():\u2028x\r\n-')
    assert [(row.line, row.fields["prompt"]) for row in rows] == [
        (1, 'Why, "then"?'),
        (3, "  def f():\u2028x"),
        (4, "-"),
    ]


@pytest.mark.parametrize(
    "prompts",
    [
        [
            "Name a river",
            "Name a hill",
            "Define these words: cue, prompt, hint",
            "Say hi, then stop",
        ],
        ["One, two; three", "Which: cue; prompt; hint", "  a | prompt | b"],
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_prompt_that_names_the_column_is_whole_and_no_header(tmp_path, name, prompts):
    lines = ["Prompt", *prompts] if name == "a.csv" else prompts
    assert [row.fields["prompt"] for row in read(tmp_path, name, "\n".join(lines))] == prompts


JOINED = 'id,prompt\n1,a\n2,"b, c"\n'
NAILS = 'id\tprompt\n1\t"Open\n2\tMiddle\n3\tA nail of 5"\n4\tLast\n'


@pytest.mark.parametrize(
    ("name", "content", "flags", "prompts"),
    [
        ("a.csv", f"{JOINED}\ufeff{JOINED.replace('id', 'ID')}", {}, ["a", "b, c"] * 2),
        ("a.csv", 'id, prompt\n1, "a, b"\n', {}, ["a, b"]),
        ("a.csv", "id,prompt\n1,    return x\n", {}, ["    return x"]),
        ("a.csv", 'prompt,"a long\nname"\na,1\n', {}, ["a"]),
        ("a.csv", "prompt,kind\na,prompt\n", {}, ["a"]),
        ("a.csv", "Prompt\nid,prompt\n1,a\n", {"header_line": 2}, ["a"]),
        ("a.csv", "Prompt\nid,prompt\n1,a\n", {"header_line": 1}, ["id,prompt", "1,a"]),
        ("a.csv", "Title\n" * 40 + "prompt\na", {"header_line": 41}, ["a"]),
        ("a.tsv", NAILS, {"quotes": False}, ['"Open', "Middle", 'A nail of 5"', "Last"]),
        ("a.tsv", NAILS, {"quotes": True}, ["Open\n2\tMiddle\n3\tA nail of 5", "Last"]),
        ("a.tsv", 'id\tprompt\tx\n1\t"a\nb"\t2\n', {}, ["a\nb"]),
        ("a.csv", 'id,prompt\n1,"a\nb, c"\n', {}, ["a\nb, c"]),
        ("a.txt", "id\tprompt\n1\ta\n", {"format": "csv"}, ["a"]),
        ("a.md", '{"a": 1}\n', {"format": "text"}, ['{"a": 1}']),
        ("a.txt", "café €".encode("cp1252"), {"encoding": "cp1252"}, ["café €"]),
        ("a.txt", "你好\n世界\n".encode("utf-16-le"), {"encoding": "utf-16-le"}, ["你好", "世界"]),
        ("a.json", '["a", {"prompt": "b"}]', {}, ["a", "b"]),
        ("a.json", '{\n  "prompt": "a"\n}', {}, ["a"]),
        ("a.xlsx", workbook(A=[["prompt"], ["a"]], B=[["prompt"], ["b"]]), {"sheet": "B"}, ["b"]),
    ],
    ids=range(19),
)
def test_a_file_with_one_reading_or_a_flag_that_picks_one(tmp_path, name, content, flags, prompts):
    assert [row.fields["prompt"] for row in read(tmp_path, name, content, **flags)] == prompts


def test_a_workbook_is_read_like_a_table(tmp_path):
    rows = [[], [None, "Survey"], [None, "id", "Prompt"], [None, 7, "a, b"], [], [None, 1.5, 42]]
    opened = source(tmp_path, "a.xlsx", workbook(Notes=[["Read me"]], Data=rows))
    assert [(row.line, json.dumps(row.fields)) for row in opened.rows()] == [
        (4, '{"id": 7, "prompt": "a, b"}'),
        (6, '{"id": 1.5, "prompt": 42}'),
    ]
    assert "'Data'" in opened.remarks[0] and "the header is line 3" in opened.remarks[1]
    assert sent(work(tmp_path, workbook(A=[["prompt"], [42]]), "a.xlsx")) == [said("42")]


def test_a_cell_that_is_merged_down_counts_in_each_of_its_rows(tmp_path):
    book = workbook("A2:A3", A=[["task", "prompt"], ["Spell", "a"], [None, "b"], [None, "c"]])
    assert [row.fields["task"] for row in read(tmp_path, "a.xlsx", book)] == ["Spell", "Spell", ""]


def test_parquet_keeps_its_values_and_a_null_is_no_setting(tmp_path):
    values = {"day": datetime.date(2024, 2, 1), "cost": Decimal("1.10"), "x": [1e999, float("nan")]}
    rows = [
        {"Messages": [said("a")], "sampling_params": {"top_k": 1}, **values},
        {"Messages": [said("b")], "sampling_params": {"seed": 2}},
    ]
    first, second = read(tmp_path, "a.parquet", parquet(rows))
    assert JsonlWriter().encode(first.fields) == (
        b'{"messages": [{"role": "user", "content": "a"}], "sampling_params": {"top_k": 1}, '
        b'"day": "2024-02-01", "cost": 1.10, "x": [1e999, null]}\n'
    )
    assert (second.line, second.fields["sampling_params"]) == (2, {"seed": 2})


def test_without_the_files_extra_the_line_that_installs_it_is_printed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(MissingExtra, match=r"files extra.*\n.*install.*\[files\]"):
        read(tmp_path, "a.parquet", b"PAR1")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt.gz", "a.parquet"])
def test_a_file_that_can_stream_is_not_held_in_memory(tmp_path, name):
    text, count = "x" * 2000, 4000
    content = {
        "a.csv": lambda: "prompt\n" + f"{text}\n" * count,
        "a.txt.gz": lambda: gzip.compress(f"{text}\n".encode() * count),
        "a.parquet": lambda: parquet([{"prompt": text}] * count),
    }.get(name, lambda: f'"{text}"\n' * count)()
    opened = source(tmp_path, name, content)
    tracemalloc.start()
    try:
        assert sum(row.fields == {"prompt": text} for row in opened.rows()) == count
        assert tracemalloc.get_traced_memory()[1] < len(text) * count / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,prompt\n1,a\n2,one, two\n3,b\n", "3 cells, but the header has 2"),
        ("a.csv", "prompt\na\nPrompt\nb\n", "the header again"),
        ("a.jsonl", '\n"a"\n{"prompt": \n"b"', "not JSON"),
        ("a.jsonl", '\n"a"\n' + "[" * 100_000 + '1\n"b"', "not JSON"),
        ("a.jsonl", '\n"a"\n17\n"b"', "should be a JSON object"),
        ("a.jsonl", '\n"a"\n{"prompt": "x", "Prompt": "y"}\n"b"', "mean the same"),
        ("a.json", '\n"a"\n{"prompt": "x", "prompt": "y"}\n"b"', "'prompt' twice"),
    ],
    ids=range(7),
)
def test_a_bad_row_costs_only_its_own_line(tmp_path, name, content, cause):
    first, bad, last = read(tmp_path, name, content)
    assert (first.fields["prompt"], bad.line, last.line, last.fields["prompt"]) == ("a", 3, 4, "b")
    assert cause in bad.fault


REFUSED = [
    ("a.txt", "prompt\nWhy?\n", {}, "a table. Give --format csv"),
    ("a.txt", "Title\nid,prompt\n1,Why?\n", {}, "a table"),
    ("a.txt", "id\tquestion\n1\tWhy?\n", {}, "a table"),
    ("a.txt", '{"prompt": "Why?"}\n', {}, "JSON"),
    ("a.txt", json.dumps(ROWS, indent=2), {}, "an array. Give --format json"),
    ("a.txt", "{\\rtf1\\ansi\nWhy?}", {}, "markup"),
    ("a.txt", "<!DOCTYPE html>\n<p>Why?", {}, "markup"),
    ("a.txt", "<div>\n<p>Why?</p>\n</div>", {}, "markup"),
    ("a.txt", "<p>Why?</p>\n<p>How?</p>", {}, "markup"),
    (
        "a.csv",
        "id,question\n1,Why?\n2,prompt\n3,How?\n",
        {},
        "Line 3 could be the header, or a row",
    ),
    ("a.csv", "id,kind,text\n1,prompt,Why?\n2,reply,So\n", {}, "Line 2 could be the header, or a"),
    ("a.csv", "Name a hill\ncue,prompt,hint\nSay hi\n", {}, "Line 2 could be the header, or a row"),
    ("a.csv", "```csv\nprompt\nWhy?\n```\n", {}, "markup"),
    ("a.csv", "| id | prompt |\n|---|---|\n| 1 | Why? |\n", {}, "markup"),
    ("a.tsv", 'prompt\n"Open\nMiddle\nA nail of 5"\n', {}, "Lines 2 to 4"),
    ("a.rtf", "{\\rtf1\\ansi\nWhy?}", {}, "does not end in one of .jsonl"),
    ("a", "Why?\n", {}, "--format"),
    ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", {}, "is compressed"),
    ("a.jsonl.gz", gzip.compress(b'"a"\n' * 99)[:-9], {}, "cannot be unpacked"),
    ("a.jsonl.gz", '"a"\n', {}, "cannot be unpacked"),
    ("a.csv", "id,question\n1,Why?\n", {}, "no header with 'prompt'.* has 'id', 'question'"),
    ("a.csv", "a,b\n1,2\n", {"template": "{a} {c}"}, "no header with 'a', 'c'"),
    ("a.csv", "Prompt,prompt\na,b\n", {}, "two columns for 'prompt'"),
    ("a.csv", "Prompt,\nid,prompt\n1,a\n", {}, "could be line 1 or line 2"),
    ("a.csv", "Prompt\nid, prompt\n1, a\n", {}, "could be line 1 or line 2"),
    ("a.csv", "Notes, prompt, v2\nprompt,id,x\na,1,2\n", {}, "could be line 1 or line 2"),
    ("a.csv", "Name a hill\nDefine: cue, prompt\nSay hi, then stop\n", {}, "Line 2 could be the"),
    ("a.csv", "Define: cue, prompt, hint\nSay hi, then stop\n", {}, "Line 1 could be the"),
    ("a.csv", "id,prompt\n1,a\nprompt,id\nb,2\n", {}, "Line 3 repeats the header in another"),
    ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', {}, "line 3 is not CSV"),
    ("a.csv", 'id,prompt\n1,"Say "hi"\nand then, stop"\n', {}, "line 2 is not CSV"),
    ("a.tsv", NAILS, {}, "Lines 2 to 4 .* --no-quotes"),
    ("a.csv", "id,prompt\n1,a\n2,caf\xe9\n".encode("cp1252"), {}, "line 3 .* 0xE9.*--encoding"),
    ("a.jsonl", '{\n  "prompts": [\n    "a",\n    "b"\n  ]\n}', {}, "spans lines"),
    ("a.jsonl", '{"prompts": ["a",\n"b"\n]}', {}, "spans lines"),
    ("a.json", '\n[\n"a",\n"b"\n"c"]', {}, "not valid JSON: .* line 5"),
    ("a.csv", workbook(A=[["prompt"]]), {}, "workbook"),
    ("a.xlsx", "prompt\na\n", {}, "cannot be read as a workbook"),
    ("a.xlsx", workbook(A=[["prompt"]], B=[["prompt"]]), {}, "'A', 'B' each .* --sheet"),
    ("a.xlsx", workbook(A=[["prompt"]]), {"sheet": "B"}, "no sheet 'B', but 'A'"),
    ("a.xlsx", workbook(A=[]), {}, "no header"),
    ("a.parquet", parquet(ROWS)[:-20], {}, "cannot be read as Parquet"),
    ("a.txt", "你好\n世界\n".encode("utf-16-le"), {}, "--encoding utf-16-le"),
    ("a.txt", "Why?".encode("utf-16")[:-1], {}, "not utf-16 text"),
    ("a.txt", "\n \n", {}, "is empty"),
    ("a.txt", "Why?", {"encoding": "klingon"}, "--encoding should name"),
    ("a.txt", "Why?", {"prompt_column": "q"}, "no --prompt-column"),
    ("a.jsonl", '"a"', {"sheet": "q"}, "no --sheet"),
    ("a.jsonl", '"a"', {"template": 'Say {"a": 1} to {prompt}'}, "a brace that is text as {{"),
    ("a.jsonl", '"a"', {"template": "Hello"}, "should name one or more columns"),
]


@pytest.mark.parametrize(("name", "content", "flags", "cause"), REFUSED, ids=range(len(REFUSED)))
def test_a_file_that_is_ambiguous_or_unreadable_is_refused(tmp_path, name, content, flags, cause):
    with pytest.raises(BatchError, match=cause):
        read(tmp_path, name, content, **flags)


def test_names_that_we_know_are_lowered_and_others_keep_their_case(tmp_path):
    messages = [{"Role": "SYSTEM", "Content": "User"}, said("b", "User")]
    line = {"Messages": messages, "URL": 1, "My_Id": 3}
    assert sent(work(tmp_path, line)) == [said("User", "system"), said("b")]
    (row,) = read(tmp_path, "a.jsonl", json.dumps(line))
    assert row.fields == {"messages": messages, "url": 1, "My_Id": 3}
    (row,) = read(tmp_path, "a.jsonl", '{"Custom_ID": "a", "URL": "b", "Body": {}}')
    assert list(row.fields) == ["custom_id", "url", "body"]


def test_messages_are_read_as_the_gateway_reads_them(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    line = {"messages": [said("Be brief", "developer"), said(parts)]}
    assert sent(work(tmp_path, line)) == [said("Be brief", "system"), said("a\nb")]


ANSWERED = [said("Name a river"), said("The Tagus", "assistant")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"messages": [said("a", "human")]}, "messages[0].role should be 'system'"),
        ({"messages": [said([{"type": "input_audio"}])]}, "only text"),
        ({"messages": [5, 6]}, "messages should be a list of objects"),
        ({"messages": ANSWERED}, "ends with an answer"),
        ({"prompt": ANSWERED}, "ends with an answer"),
        ({"prompt": ["a", "b"]}, "prompt should be text"),
        ({"instruction": "a", "input": "b"}, "keys are 'instruction', 'input'. Name"),
        ({"prompt": "a", "max_completion_tokens": 2}, "'max_completion_tokens' would have no"),
        ({"prompt": "a", "System Prompt": "b", "topP": 0}, "'System Prompt', 'topP' would have no"),
        ({"prompt": "a", "response_format": {"type": "json_object"}}, "--keep-column"),
    ],
    ids=range(10),
)
def test_a_row_that_would_not_run_as_it_was_meant_is_refused(tmp_path, line, cause):
    refused = work(tmp_path, line)
    assert (refused.jobs, cause in str(refused.fault)) == ([], True)


def test_a_row_can_say_that_it_means_what_would_be_refused(tmp_path):
    line = {"messages": ANSWERED, "sampling_params": {"continue_final_message": True}}
    assert sent(work(tmp_path, line)) == ANSWERED
    line = {"prompt": "a", "Seed": 3, "system": ""}
    assert work(tmp_path, line, keep_column=["seed"]).jobs == [([said("a")], {})]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", {"System": "{a.b}", "a.b": 1.5, "input": None}),
        ("a.csv", "Title\nSYSTEM;a.b;input\n{a.b};1.5;\n"),
    ],
)
def test_a_template_joins_columns_whose_text_stays_text(tmp_path, name, content):
    built = work(tmp_path, content, name, template="{{{system}}} {a.b}:{input}")
    assert sent(built) == [said("{{a.b}} 1.5:")]


def test_a_template_needs_its_columns_and_some_text_in_them(tmp_path):
    assert "no 'b'. Its keys are 'a'" in str(work(tmp_path, {"a": 1}, template="{a}{b}").fault)
    assert "is empty" in str(work(tmp_path, {"a": " "}, template="Say {a}").fault)


def test_numbers_pass_through_as_they_were_spelled(tmp_path):
    line = (
        '{"a": 1e999, "b": [1.10, 0.12345678901234567890123, 1E-400], "c": 12345678901234567890123'
    )
    (row,) = read(tmp_path, "a.jsonl", line + "}")
    assert JsonlWriter().encode(row.fields).decode() == line + "}\n"
    assert CsvWriter(["a"], ",").encode(row.fields) == b"1e999\r\n"
    ((_, options),) = work(tmp_path, '{"prompt": "a", "sampling_params": {"top_p": 0.50}}').jobs
    assert options == {"top_p": 0.5}


@given(st.text("=+-@ \t\r\n;,\"'1a", max_size=6))
def test_text_in_a_table_is_kept_and_is_never_a_formula(text):
    line = CsvWriter(["text"], ",").encode({"text": text}).decode()
    ((cell,),) = csv.reader(io.StringIO(line, newline=""))
    assert cell in (text, f"'{text}")
    if cell.lstrip()[:1] in tuple("=+-@"):
        float(cell.replace(",", "."))
