"""The one reader: tables, JSON and folders as people save them."""

import csv
import io
import json

import pytest

from xnnquant import CalibrationError, FileFormatError
from xnnquant.hub.data.examples import picture_examples, text_examples
from xnnquant.hub.text.chat import turns
from xnnquant.hub.text.text_files import read_documents

ROWS = [("a fine, warm film", "1"), ('"no" he said; twice', "0"), ("café culture\nat its best", "1"), ("dull", "0")]


def table(rows=ROWS, header=("sentence", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()


def read(tmp_path, content, name="data.csv"):
    (tmp_path / name).write_bytes(content.encode())
    return [(each.source, each.label) for each in text_examples(tmp_path / name, "The data")]


SAME_TABLES = {
    "plain": table(),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "bars": table(delimiter="|"),
    "all quoted": "\ufeff" + table(quoting=csv.QUOTE_ALL),
    "a title": "Reviews, by text\n\n" + table(),
    "details": "sep=;\nQuery;all\nExported;today\n;\n" + table(delimiter=";"),
    "empty rows": table([ROWS[0], (), ("", ""), ("  ",), *ROWS[1:], ("", "")]),
    "other columns": table([(n, b, a, "") for n, (a, b) in enumerate(ROWS)], ("", "Label ", " SENTENCE", "")),
    "no header": table(header=None),
    "no header, but a title": "My reviews\n\n" + table(header=None, delimiter=";"),
    "no header, and numbered": table([(n, b, a) for n, (a, b) in enumerate(ROWS)], None, delimiter="\t"),
    "unknown names": table(header=("Satz", "Note"), delimiter=";"),
    "a known label": table(header=("comment_text", "label")),
}


@pytest.mark.parametrize("name", SAME_TABLES)
def test_a_table_reads_alike_however_it_was_saved(name, tmp_path):
    assert read(tmp_path, SAME_TABLES[name]) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", '"no" he said\t0\nshe said "yes\t1\n', [('"no" he said', "0"), ('she said "yes', "1")]),
        ("a.txt", "good film\tpos\nbad film\tneg\n", [("good film", "pos"), ("bad film", "neg")]),
        ("a.txt", "text\r\n\r\n one, two \r\nthree\tfour", [("text", None), ("one, two", None), ("three\tfour", None)]),
        ("a.csv", 'text\none, two\n"three, four"\n', [("one, two", None), ("three, four", None)]),
        ("a.csv", "one\ntwo, three\nfour\n", [("one", None), ("two, three", None), ("four", None)]),
        ("a.csv", "is it on,question\nit is,answer\nwhy,question\nso,answer\n", None),
        ("a.csv", "passage,query\nIt is far.,where\n", [(("where", "It is far."), None)]),
        ("a.tsv", "how far is it\tit is a mile\t1\nwho is she then\tit is a cat\t0\n", None),
        ("a.tsv", "it is a mile away\tn/a\nit is a cat\t0\nit is a dog\t1\n", None),
        ("a.json", '[\n {"Text": "a", "label": 0},\n\n "b"\n]', [("a", 0), ("b", None)]),
        ("a.jsonl", '["q", "p"]\n{"body": "b", "label": "x"}', [(("q", "p"), None), ("b", "x")]),
    ],
)
def test_other_forms(name, content, expected, tmp_path):
    if expected is None:
        cells = [line.replace(",", "\t").split("\t") for line in content.splitlines()]
        expected = [(row[0] if len(row) == 2 else tuple(row[:2]), row[-1]) for row in cells]
    assert read(tmp_path, content, name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\n\none, two,1\n", "Line 3 of .* has 3 cells, where the table has 2 columns"),
        ("a.csv", 'text,label\nfine,1\n"open,1\nlast,0\n', "Line 3 of .* Close each quote"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "1,2\n3,4\n", "does not show which column"),
        ("a.csv", "text,label\n", "holds no texts"),
        ("a.xlsx", "PK", "Save it as CSV"),
        ("a.json", '[\n"a",\n\n"b"\n"c"]', "Line 5 of .* is not JSON"),
        ("a.json", '[{"a": "b", "c": "d"}]', "Record 1 of .* holds the keys a, c"),
    ],
)
def test_the_cause_is_named(name, content, message, tmp_path):
    with pytest.raises(CalibrationError, match=message):
        read(tmp_path, content, name)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_language_model_takes_one_array_and_a_table(indent, tmp_path):
    alpaca = [
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Hi", "input": "", "output": "Ho"},
    ]
    chats = [turns("Add.\n\n1 2", "3"), turns("Hi", "Ho")]
    (tmp_path / "alpaca.json").write_text(json.dumps(alpaca, indent=indent))
    (tmp_path / "chat.json").write_text(json.dumps(chats[0], indent=indent))
    (tmp_path / "alpaca.csv").write_text(table([each.values() for each in alpaca], alpaca[0].keys()), newline="")
    assert read_documents(tmp_path / "alpaca.json") == read_documents(tmp_path / "alpaca.csv") == chats
    assert read_documents(tmp_path / "chat.json") == chats[:1]


def test_a_folder_of_pictures_has_stray_files_and_links(tmp_path):
    pytest.importorskip("PIL")
    wanted = ["photos/cat/2024/b.PNG", "photos/cat/a.jpeg", "elsewhere/c.webp"]
    stray = ["photos/cat/._a.jpeg", "photos/.cache/d.jpg", "photos/__MACOSX/e.jpg", "photos/Thumbs.db", "photos/a.pdf"]
    for name in (*wanted, *stray):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "photos/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/cat/loop").symlink_to(tmp_path / "photos")
    found = [(each.source.name, each.folders) for each in picture_examples(tmp_path / "photos", "The data")]
    assert found == [("b.PNG", ("cat", "2024")), ("a.jpeg", ("cat",)), ("c.webp", ("dog",))]

    (tmp_path / "list.csv").write_text("photos/cat/a.jpeg;tabby cat\nelsewhere/c.webp;golden retriever\n")
    found = [(each.source, each.label) for each in picture_examples(tmp_path / "list.csv", "The data")]
    assert found == [(tmp_path / wanted[1], "tabby cat"), (tmp_path / wanted[2], "golden retriever")]
    (tmp_path / "list.csv").write_text("file,class\nabsent.jpg,cat\n")
    with pytest.raises(FileFormatError, match=r"Line 2 of .* names no file"):
        picture_examples(tmp_path / "list.csv", "The data")
