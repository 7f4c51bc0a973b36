import gzip
import io
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nspeed
from nspeed.datasets import Corpus, Dataset
from nspeed.datasets.files import file_rows

ROWS = ["Café, naïve.", "Two\nlines \u2028 😀", "The end"]
TEXT = "\n\n".join(ROWS)


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=2)
    return file.getvalue()


def read(path, content, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with Corpus(Dataset(path, **options), ()) as corpus:
        return corpus.text()


LINES = json_lines({"id": "x", "text": row} for row in ROWS)
SAVED = {
    "plain.txt": TEXT,
    "final-newline.txt": TEXT + "\n",
    "windows.txt": (TEXT + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.txt": TEXT.encode("utf-16"),
    "unmarked.txt": TEXT.encode("utf-16-le"),
    "packed.txt.gz": gzip.compress(TEXT.encode()),
    "rows.jsonl": LINES,
    "rows-without-suffix": LINES,
    "spaced.JSONL": ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "strings.jsonl": json_lines(ROWS),
    "capital.jsonl": json_lines({"url": "x", "Text": row} for row in [*ROWS, None]),
    "only-strings.jsonl": json_lines({"id": 1, "body": row} for row in ROWS),
    "list.json": json.dumps([{"text": row} for row in ROWS], indent=2),
    "rows.parquet": parquet(url=list("abcd"), text=[None, *ROWS]),
    "large.pq": parquet(body=pa.array(ROWS, pa.large_string())),
    "categories.parquet": parquet(text=pa.array(ROWS).dictionary_encode()),
}
BAD = {
    "empty.txt": (" \n\n", "is empty"),
    "latin.txt": ("Fine\nCafé".encode("cp1252"), "line 2. Save it as UTF-8"),
    "binary.txt": (bytes(range(256)), "binary"),
    "table.csv": ("id,text\n1,a\n", "is a table"),
    "cut.txt.gz": (SAVED["packed.txt.gz"][:-9], "cut short"),
    "cut.jsonl": (LINES[:-5], "Line 3 .* not valid JSON"),
    "mixed.jsonl": (json_lines([{"text": "a"}, {"body": "b"}]), "Line 2 .* no field 'text'"),
    "number.jsonl": (json_lines([{"text": 5}]), "5 in place of text"),
    "half.jsonl": ('{"text": "\\ud83d"}', "half of a character"),
    "ambiguous.jsonl": (json_lines([{"question": "a", "answer": "b"}]), "'question', 'answer'.*--text_field"),
    "cut.parquet": (SAVED["rows.parquet"][:-9], "cannot be read as Parquet"),
    "numbers.parquet": (parquet(text=[1, 2]), "holds int64"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_text(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == TEXT


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_explained(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(nspeed.InputError, match=message):
        read(tmp_path / name, content)


def test_a_field_can_be_named_in_rows_only(tmp_path):
    assert read(tmp_path / "a.jsonl", LINES, field="id") == "x\n\nx\n\nx"
    assert read(tmp_path / "a.parquet", SAVED["rows.parquet"], field="url") == "a\n\nb\n\nc\n\nd"
    with pytest.raises(nspeed.OptionError, match="plain text"):
        read(tmp_path / "a.txt", TEXT, field="id")


def test_a_file_is_read_only_as_far_as_the_tokens_need(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES * 2000 + "not JSON")
    with Corpus(Dataset(tmp_path / "a.jsonl"), ()) as corpus:
        assert corpus.tokens(lambda text: list(map(ord, text)), 4) == list(map(ord, "Café"))


@pytest.mark.parametrize("end", [" ", "\n"], ids=["one line", "many lines"])
def test_the_memory_for_the_first_tokens_does_not_follow_the_files_size(tmp_path, end):
    (tmp_path / "a.txt").write_text(f"some more words{end}" * 500_000)
    tracemalloc.start()
    try:
        with Corpus(Dataset(tmp_path / "a.txt"), ()) as corpus:
            assert corpus.tokens(lambda text: list(map(len, text.split())), 4) == [4, 4, 5, 4]
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("length", [65535, 65536, 65537, 140_000])
def test_a_long_line_stays_one_line(tmp_path, length):
    rows = ["é" * length, "next"]
    assert read(tmp_path / "a.txt", "\r\n".join(rows) + "\r\n") == "\n".join(rows)
    assert list(file_rows(tmp_path / "a.txt")) == rows
    assert read(tmp_path / "no-suffix", json_lines({"text": row} for row in rows)) == "\n\n".join(rows)
    with pytest.raises(nspeed.InputError, match="line 2"):
        read(tmp_path / "a.txt", rows[0].encode() + b"\n\xff")


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=30), st.integers(1, 35))
def test_the_first_tokens_are_those_of_the_whole_text(tmp_path_factory, lengths, count):
    path = tmp_path_factory.getbasetemp() / "words.txt"
    path.write_text(" ".join("a" * length for length in lengths))
    with Corpus(Dataset(path), ()) as corpus:
        assert corpus.tokens(lambda text: list(map(len, text.split())), count) == lengths[:count]
