"""Tables and JSON, as users have them."""

import ast
import csv
import io
import json
import shlex
import uuid

import corpora
import pytest
from commands import refusal
from corpora import rows

from nanopoly import prepare


@pytest.fixture
def read(tmp_path):
    def read(name, content, **flags):
        (tmp_path / name).write_bytes(content.encode())
        return corpora.read(tmp_path / name, **flags)

    return read


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


STORIES = sorted(f"  Story {n}:\n\nthe café {'ends ' * (n % 7)}\n" for n in range(40))


def table(texts, **options):
    file = io.StringIO()
    csv.writer(file, **options).writerows([("id", "text", "x"), *((1, t, 'a,";') for t in texts)])
    return file.getvalue()


def test_ways_of_saving_rows_give_the_same_documents(read):
    for name, content in {
        "bom.jsonl": "\ufeff" + rows(STORIES).replace("\n", "\r\n"),
        "raw.JSONL": rows(STORIES, ensure_ascii=False).rstrip(),
        "gaps.ndjson": "\n" + rows(STORIES).replace("\n", "\n \t\n"),
        "scrapy.jl": rows(STORIES),
        "array.json": json.dumps([{"photo": "a.jpg"}] * 150 + [{"text": s} for s in STORIES]),
        "pretty.json": "\ufeff\n" + json.dumps([{"text": story} for story in STORIES], indent=2),
        "excel.csv": "\ufeff" + table(STORIES, delimiter=";"),
        "quoted.CSV": table(STORIES, quoting=csv.QUOTE_ALL),
        "titled.csv": "Stories,,\n\n" + table(STORIES).replace("text", " Text", 1) + ",,\n\n",
        "tabs.tsv": table(STORIES, delimiter="\t"),
        "empty rows.json": rows(["", None]) + "{}\n" * 150 + rows(STORIES),
        "inner.jsonl": rows(story.replace("\n", "\r\n") for story in STORIES),
    }.items():
        assert read(name, content) == STORIES, name


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", "q,n,a\nWhy?,1,So.\n,2,Yes.\n"),
        ("a.json", '[{"a": "So.", "q": "Why?"}, {"q": null, "a": "Yes."}]'),
    ],
)
def test_several_fields_are_joined_by_a_line_end_and_each_must_exist(read, name, content):
    assert read(name, content, text_field=["q", "a"]) == ["Why?\nSo.", "Yes."]
    with pytest.raises(ValueError, match="--text_field"):
        read(name, content, text_field=["q", "answer"])


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.csv", "kind;body\ntext;Hello\ntext;Bye\n", r"has \['kind', 'body'\]"),
        ("a.csv", "name\nAnn\nBob\n", r"has \['name'\]"),
        ("a.csv", "text,text\na,b\n", "one column"),
        ("a.csv", "", "one column"),
        ("a.csv", "id,text\n1,a\n2,one, two\n", "line 3 .* more cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line .* quote"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3 .* not valid JSON"),
        ("a.json", json.dumps([{"text": "a"}] * 9), "over 99 characters; use JSON Lines"),
        ("a.jsonl", rows([None] * 9), "no text in 'text'"),
        ("a.jsonl", rows("ab") + '{"text": ["a", true]}', "line 3 of .*a.jsonl has bool, not text"),
        ("a.jsonl", rows("ab") + "12", "line 3 .* int, not text"),
        ("a.jsonl", rows("ab") + '{"text": "cut o', "line 3 .* not valid JSON"),
        ("a.jsonl", rows("ab") + '{"text": "a\\udcff"}', "line 3 .* half a character"),
    ],
)
def test_a_bad_file_of_rows_is_refused(read, name, content, cause, monkeypatch):
    monkeypatch.setattr("nanopoly.data.rows._MOST_AT_ONCE", 99)
    with pytest.raises(ValueError, match=cause):
        read(name, content)


def test_a_lone_column_may_hold_any_delimiter_and_long_cells(read):
    long = "a, b" * 50_000
    content = f'text\n{long}\nb\tc;d|e\n"c\t""d""\ne"\n'
    assert read("a.csv", content) == [long, "b\tc;d|e", 'c\t"d"\ne']


# ---- TSV ----


@pytest.mark.parametrize("layout", ["{0}\t{1}", "{1}\t{0}", "{0}\t{1}\t"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"It begins', "and goes on", 'and ends."', "More"],
        ['"Hello," she said.', "Bye"],
        ['"Never closed', "b"],
        ['"Whole"', 'a 5" nail'],
    ],
)
def test_a_tsv_without_quoting_has_a_row_for_each_line(read, texts, layout):
    lines = [layout.format(*cells) for cells in [("id", "text"), *enumerate(texts)]]
    assert read("a.tsv", "Title\n\n" + "\n".join(lines) + "\n\n") == sorted(texts)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("column", [0, 1, 2])
@pytest.mark.parametrize("hard", ['"Hello," she said.', 'two\n\n"lines"\n', "a\ttab"])
def test_a_spreadsheets_tsv_loses_its_quotes(read, hard, column, quoting):
    file = io.StringIO()
    for text in ("text", hard, "plain"):
        cells = ["x", "y"]
        cells.insert(column, text)
        csv.writer(file, delimiter="\t", quoting=quoting).writerow(cells)
    assert read("a.tsv", file.getvalue()) == sorted([hard, "plain"])


def test_a_tsv_that_could_be_either_is_refused(read):
    with pytest.raises(ValueError, match="could be a row"):
        read("a.tsv", 'text\n"one\ntwo"\n')


# ---- JSON ----

CHATS = [
    {"messages": [{"role": "user", "content": f"Is it {n}?"}, {"role": "bot", "content": "Yes."}]}
    for n in range(2)
]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "value, field, expected",
    [
        (CHATS, "messages.content", ["Is it 0?\nYes.", "Is it 1?\nYes."]),
        (
            CHATS,
            ["messages.role", "messages.content"],
            ["user\nIs it 0?\nbot\nYes.", "user\nIs it 1?\nbot\nYes."],
        ),
        ({"v": 1, "data": [{"text": "a"}, {"id": 2}, {"text": "b"}]}, "data.text", ["a", "b"]),
        ({"a": {"b": [{"q": "1", "r": "2"}, {"r": "3"}]}}, ["a.b.q", "a.b.r"], ["1\n2", "3"]),
        (
            {"log": [{"text": ["see", {"text": "this"}]}, {"text": "b"}]},
            "log.text",
            ["b", "see\nthis"],
        ),
        (["a", "b"], "text", ["a", "b"]),
        ([["a", "b"], ["c"]], "text", ["a\nb", "c"]),
        ([{"a.b": "dotted"}, {"a": {"b": "nested"}}], "a.b", ["dotted", "nested"]),
        (
            [{"q": "1", "input": "2"}, {"q": "3"}, {"input": "4"}],
            ["q", "input"],
            ["1\n2", "3", "4"],
        ),
    ],
)
def test_a_field_reaches_into_objects_and_lists(read, value, field, expected, indent):
    assert read("a.json", json.dumps(value, indent=indent), text_field=field) == expected
    if isinstance(value, list):
        assert read("a.jsonl", json_lines(value), text_field=field) == expected


def test_one_line_of_json_lines_is_one_document(read):
    assert read("a.jsonl", json_lines(CHATS[:1]), text_field="messages.content") == [
        "Is it 0?\nYes."
    ]


@pytest.mark.parametrize("field", ["text", "messages", "messages.contnt"])
@pytest.mark.parametrize(
    "name, content", [("a.jsonl", json_lines(CHATS)), ("a.json", json.dumps(CHATS[0]))]
)
def test_a_refusal_offers_fields_that_work(read, name, content, field):
    with pytest.raises(ValueError, match="choose a --text_field from") as error:
        read(name, content, text_field=field)
    offers = ast.literal_eval(str(error.value).partition("--text_field from ")[2])
    assert offers == ["messages.content", "messages.role"]
    assert all(len(read(name, content, text_field=offer)) == 2 for offer in offers)


def keyed_by(keys):
    return {key: {"role": "user", "parts": [f"This is what {key} said."]} for key in keys}


UUIDS = [str(uuid.UUID(int=n * 7**40)) for n in range(40)]


@pytest.mark.parametrize(
    "value",
    [
        [{"title": "Hi", "mapping": keyed_by(UUIDS[n::10])} for n in range(10)],
        [{"title": "Hi", "mapping": keyed_by(UUIDS[:2])}],
        {"who": {"0": "Ann", "1": "Bob"}, "text": {"0": "Hello", "1": "Bye"}},
        keyed_by(f"post_{n}" for n in range(30)),
    ],
    ids=["ChatGPT", "one short chat", "pandas", "other keys"],
)
def test_a_field_that_holds_one_item_of_many_is_not_offered(read, value):
    with pytest.raises(ValueError, match="no --text_field will work.*write each row as"):
        read("a.json", json.dumps(value))


@pytest.mark.parametrize(
    "value, offers",
    [
        ([{"photo": "a.jpg"}] + [{"body": "Some words"}] * 19, "['body']"),
        ([{"body": "Some words", "likes": {key: "+"}} for key in UUIDS], "['body']"),
        ({"log": [{"text": ["see ", {"type": "bold", "text": "this"}]}]}, "['log.text']"),
        ({"q": "Why so?", "a": "Just so.", "hint": "Think"}, "['a', 'q', 'hint']"),
    ],
)
def test_the_fields_that_hold_the_text_are_offered(read, value, offers):
    with pytest.raises(ValueError) as error:
        read("a.json", json.dumps(value))
    assert str(error.value).endswith(f"choose a --text_field from {offers}")


@pytest.mark.parametrize("field", ["messages.text", "messages.text_entities.text"])
def test_the_pieces_of_a_formatted_text_are_one_text(read, field):
    bold, link = {"type": "bold", "text": "this"}, {"type": "link", "text": ".org"}
    texts = [["see ", bold, " now"], [bold, link], ["two", "lines"]]
    messages = [{"text": text, "text_entities": text} for text in texts]
    messages[2]["text_entities"] = [{"text": "two"}, {"text": "lines"}]
    found = read("a.json", json.dumps({"messages": messages}), text_field=field)
    assert found == ["see this now", "this.org", "two\nlines"]
    blocks = [{"content": [{"type": "text", "text": text} for text in "ab"]}]
    assert read("a.json", json.dumps(blocks), text_field="content") == ["a\nb"]


def test_json_that_is_nested_too_deeply_is_refused(read):
    with pytest.raises(ValueError, match="nested too deeply"):
        read("a.json", "[" * 5000 + "]" * 5000)


def test_parquet_is_refused_with_the_command_that_exports_it(tmp_path):
    path = tmp_path / "my rows.parquet"
    path.write_bytes(b"PAR1\x15\x04\x15")
    (tmp_path / "README.md").write_text("A dataset card, which is longer than the file.")
    for source in (path, tmp_path):
        message = refusal(prepare, "--input", source, "--out_dir", tmp_path / "d")
        python, flag, code, *files = shlex.split(message.splitlines()[1])
        assert (python, flag, files) == (
            "python",
            "-c",
            [path.as_posix(), f"{path.as_posix()}.jsonl"],
        )
        assert "read_parquet(sys.argv[1]).to_json(sys.argv[2]" in ast.unparse(ast.parse(code))
