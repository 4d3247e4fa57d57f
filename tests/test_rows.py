"""Tables, nested JSON and source trees, as users have them."""

import ast
import csv
import gzip
import io
import json
import random
import shlex
import uuid

import pytest
from commands import refusal

from nanopoly import prepare
from nanopoly.data.reading import Reader
from nanopoly.data.tokenizer import END_OF_TEXT


def documents(path, **flags):
    reader = Reader(**flags)
    text = "".join(reader.splits({"train": [path]})["train"])
    return sorted(text.split(END_OF_TEXT)[:-1]), reader.summary()


@pytest.fixture
def read(tmp_path):
    def read(name, content, **flags):
        (tmp_path / name).write_bytes(content.encode())
        return documents(tmp_path / name, **flags)[0]

    return read


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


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


@pytest.mark.parametrize("content", ['text\n"one\ntwo"\n', 'id\ttext\n1\t"one\n2\ttwo"\n3\n'])
def test_a_tsv_that_could_be_either_is_refused(read, content):
    with pytest.raises(ValueError, match="line 3 of .* could be a row, or the rest of a quoted"):
        read("a.tsv", content)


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


@pytest.mark.parametrize("field", ["text", "messages", "messages.contnt", ["messages.role", "x"]])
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
        ([{"photo": "a.jpg"}] + [{"body": "Some words"}] * 9, "['body']"),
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


@pytest.mark.parametrize("place", [0, 40, 300])
@pytest.mark.parametrize("name, dump", [("a.json", json.dumps), ("a.jsonl", json_lines)])
def test_a_row_without_the_field_is_empty(tmp_path, name, dump, place):
    texts = [f"message {n}" for n in range(100, 400)]
    rows = [{"text": text} for text in texts]
    rows[place:place] = [{"photo": "a.jpg"}] * 150
    (tmp_path / name).write_text(dump(rows))
    for source in (tmp_path, tmp_path / name):
        found, summary = documents(source)
        assert found == texts and "documents dropped: 150 empty" in summary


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


# ---- Source trees ----


@pytest.fixture
def tree(tmp_path):
    for name in ("a.py", "b.c", "README.md"):
        (tmp_path / name).write_text(f"in {name}")
    return tmp_path


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.out", b"\x7fELF\2\1\1" + bytes(9000)),
        ("weights.dat", random.Random(0).randbytes(9000)),
        ("sky.fits", b"a header " * 2000 + b"\0\0\xff"),
        ("tiny.pkl", b"\x80\x04K\x01."),
        ("old.gz", gzip.compress(random.Random(0).randbytes(9000), mtime=0)),
        ("package-lock.json", json.dumps({"name": "x" * 999}, indent=1).encode()),
        ("tsconfig.json", b'{\n// a comment\n"strict": true}'),
        ("log.jsonl", b'{"loss": 3}\n{"loss": 2}\n{"loss": 1}\n{"lo'),
        ("sizes.json", b'[{"text": 12}, {"text": 14}]'),
        ("losses.csv", b"step,loss\n1,2.5\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_without_text_is_skipped_and_counted(tree, name, content):
    (tree / name).write_bytes(content)
    found, summary = documents(tree)
    assert found == ["in README.md", "in a.py", "in b.c"]
    assert f"files skipped: 1 {(tree / name).suffix}" in summary


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("c.py", "café au lait".encode("cp1252"), "c.py .* --encoding"),
        ("c.md", "from Notepad".encode("utf-16"), "c.md .* --encoding"),
        ("c.txt", "with no mark".encode("utf-16-le"), "c.txt .* --encoding"),
        ("c.json", b'[{"text": "a"}, {"text": "cut o', "c.json is not valid JSON"),
        ("c.json", b'[{"text": 5}, {"text": "a"}]', "row 1 of .* has int, not text"),
        ("c.jsonl", b'{"id": 1}\n{"i\n{"text": "a"}', "line 2 of .* not valid JSON"),
    ],
    ids=["cp1252", "utf-16", "utf-16-le", "cut off", "a number first", "a broken line first"],
)
def test_text_that_cannot_be_read_is_never_skipped(tree, name, content, cause):
    (tree / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        documents(tree)


def test_a_folder_that_is_mostly_unreadable_is_refused(tree):
    for name in ("1.jsonl", "2.jsonl"):
        (tree / name).write_text(json_lines(CHATS))
    with pytest.raises(ValueError, match="1.jsonl has no 'text'.*messages.content"):
        documents(tree)
