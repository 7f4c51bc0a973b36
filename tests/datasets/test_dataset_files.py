import gzip
import io
import json
import tracemalloc

import charset_normalizer  # noqa: F401 (Its import is no part of the memory that is measured.)
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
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
    "wide.txt": TEXT.encode("utf-32"),
    "packed.txt.gz": gzip.compress(TEXT.encode()),
    "rows.jsonl": LINES,
    "rows-without-suffix": LINES,
    "spaced.JSONL": ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "strings.jsonl": json_lines(ROWS),
    "capital.jsonl": json_lines({"url": "x", "Text": row} for row in [*ROWS, None]),
    "only-strings.jsonl": json_lines({"id": 1, "body": row} for row in ROWS),
    "list.json": json.dumps([{"text": row} for row in ROWS], indent=2),
    "rows.csv": "id,Text\n" + "".join(f'1,"{row}"\n' for row in ROWS),
    "excel.csv": ("text;n\r\n;\r\n" + "".join(f'"{row}";1;\r\n' for row in ROWS)).encode("utf-8-sig"),
    "column.tsv": f'body\n{ROWS[0]}\n"{ROWS[1]}"\n{ROWS[2]}',
    "rows.parquet": parquet(url=list("abcd"), text=[None, *ROWS]),
    "large.pq": parquet(body=pa.array(ROWS, pa.large_string())),
    "categories.parquet": parquet(text=pa.array(ROWS).dictionary_encode()),
}
BAD = {
    "empty.txt": (" \n\n", "is empty"),
    "japanese.txt": ("はい、そうです。".encode("shift_jis"), "not text in Unicode or Windows-1252.*--encoding"),
    "unmarked.txt": ("Fine".encode("utf-16-le"), "no byte-order mark.*--encoding"),
    "late.txt": (b"Fine\n" * 60_000 + "Café".encode("cp1252"), "line 60001.*--encoding"),
    "binary.txt": (bytes(range(128)), "binary"),
    "wide.csv": ("id,text\n1,a\n2,b, c\n", "Row 2 .* more cells"),
    "open.csv": ('id,text\n1,a\n2,"b\n3,c\n', "Row 2 .* quote"),
    "ambiguous.csv": ("question,answer\na,b\n", "'question', 'answer'.*--text_field"),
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


@pytest.mark.parametrize(
    ("text", "encoding"), [("Привет, мир", "cp1251"), ("はい、そうです。", "shift_jis"), (TEXT, "utf-16-le")]
)
def test_any_other_encoding_can_be_named(tmp_path, text, encoding):
    assert read(tmp_path / "a.txt.gz", gzip.compress(text.encode(encoding)), encoding=encoding) == text
    assert read(tmp_path / "a.jsonl", json_lines([text]).encode(encoding), encoding=encoding) == text
    assert list(file_rows(tmp_path / "a.jsonl", encoding)) == [text]


@pytest.mark.parametrize(("encoding", "words"), [("utf-8", "Parquet"), ("hex", "no encoding"), ("", "no encoding")])
def test_an_encoding_that_cannot_apply_is_refused(tmp_path, encoding, words):
    with pytest.raises(nspeed.OptionError, match=words):
        read(tmp_path / "a.parquet", SAVED["rows.parquet"], encoding=encoding)


# Line ends and byte-order marks are changed on purpose, and no text holds a NUL.
ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"), min_size=1).filter(str.strip)
# These look less like text than their bytes do in Windows-1252, or claim another encoding.
ODD_TEXT = st.sampled_from(["Ã©", "§¶", "é\x01", "+/v8", "# coding: cp1252 é", "龘", "aЖbЖ", "😀"])


@given(
    st.lists(ANY_TEXT | ODD_TEXT, min_size=1, max_size=4).map("".join),
    st.sampled_from([0, 0, 0, 3000, 3000, 300_000]),
    st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
@settings(max_examples=100)
def test_unicode_reads_as_it_was_written_however_odd(tmp_path_factory, text, size, encoding):
    text = "Start" + text * (1 + size // len(text.encode()))
    assert read(tmp_path_factory.getbasetemp() / "odd.txt", text.encode(encoding)) == text


@given(st.lists(st.sampled_from(["é", "Grüße", "5 €", "“ÉTÉ”", "½", "año", "à"]), min_size=1).map(" ".join))
def test_windows_1252_reads_right_however_short(tmp_path_factory, text):
    assert read(tmp_path_factory.getbasetemp() / "excel.txt", text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_across_the_end_of_the_sample_changes_nothing(tmp_path, encoding, shift):
    text = "Smiles" + "." * shift + "😀" * 70_000
    assert read(tmp_path / "a.txt", text.encode(encoding)) == text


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
        read(tmp_path / "a.txt", rows[0].encode() + b"\n\xff", encoding="utf-8")


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=30), st.integers(1, 35))
def test_the_first_tokens_are_those_of_the_whole_text(tmp_path_factory, lengths, count):
    path = tmp_path_factory.getbasetemp() / "words.txt"
    path.write_text(" ".join("a" * length for length in lengths))
    with Corpus(Dataset(path), ()) as corpus:
        assert corpus.tokens(lambda text: list(map(len, text.split())), count) == lengths[:count]
