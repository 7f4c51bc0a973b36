import csv
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nspeed import InputError
from nspeed.cli.run.prompt_tables import table_records
from nspeed.cli.run.prompts import each_prompt, read_embeddings

TEXTS = ["Grüße, fox", 'Say "hi";\nthen go']
IDS = [[5, 6, 7], [8, 9]]
CHAT = [{"role": "user", "content": "Hi"}]
QUOTED = '"Say ""hi"";\nthen go"'


def read_prompts(path, **options):
    return list(each_prompt(path, **options))


def table_prompts(*args):
    return [record.prompt for record in table_records(*args)]


def read(name, text, saved_as="utf-8", **options):
    Path(name).write_bytes(text.encode(saved_as))
    return read_prompts(Path(name), **options)


def json_lines(*rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r\n")]
)
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", f'id,prompt\n1,"Grüße, fox"\n2,{QUOTED}\n', TEXTS),
        ("a.CSV", f"Text ;Id\n\nGrüße, fox;1\n;\n{QUOTED};2", TEXTS),
        ("a.tsv", f"text\tPROMPT\nx\tGrüße, fox\ny\t{QUOTED}", TEXTS),
        ("a.csv", f'id, prompt\n1, "Grüße, fox"\n2, {QUOTED}', TEXTS),
        ("a.csv", f"sep=|\nid|prompt\n1|Grüße, fox\n2|{QUOTED}", TEXTS),
        ("a.csv", f";prompt;\n0;Grüße, fox;\n;prompt;\n1;{QUOTED};\n2;;", TEXTS),
        ("a.csv", f"My export, May;\n;\nid;prompt\n0;Grüße, fox\n1;{QUOTED}", TEXTS),
        ("a.csv", f"type;prompt\ntext;Grüße, fox\ntext;{QUOTED}", TEXTS),
        ("a.csv", f"prompt\nGrüße, fox\n\n{QUOTED}", TEXTS),
        ("a.csv", f"Question\nGrüße, fox\n{QUOTED}", TEXTS),
        ("a.csv", "prompt\n 1\n2,3", [" 1", "2,3"]),
        ("a.csv", "prompt\n|\n,,\nGo", ["|", "Go"]),
        ("a.csv", "Once upon a time", ["Once upon a time"]),
        ("a.csv", "Name a river.\nWell, say more!\nGo", ["Name a river.", "Well, say more!", "Go"]),
        ("a.csv", 'Who is it?;;\n"Why; and how?";;', ["Who is it?", "Why; and how?"]),
        ("a.txt", "One\n\ntwo \n \n\n", ["One\n\ntwo "]),
        ("a.csv", "5,6,7\n8,9", IDS),
        ("a.csv", "5 6  7\n8 9", IDS),
        ("a.csv", '"[5, 6, 7]"\n[8, 9]', IDS),
        ("a.csv", "5;6;7\n\n8;9;", IDS),
        ("a.csv", ",0,1,2\n0,5,6,7.0\n1,8,9,", IDS),
        ("a.csv", "token_1\ttoken_2\ttoken_3\n5\t6\t7\n8\t9", IDS),
        ("a.csv", 'name,Input IDs\na,"[5, 6, 7]"\nb,8 9', IDS),
        ("a.csv", "input_ids\n5,6,7\n8,9", IDS),
        ("a.csv", ",5,6,7\n8,9,,", IDS),
        ("a.csv", 'input_ids,attention_mask\n"[4, 8, 9]","[0, 1, 1]"', IDS[1:]),
        ("a.csv", "input_ids,attention_mask\n8,1\n9,1\n4,0", IDS[1:]),
        ("a.csv", ",0\n0,5\n1,6\n2,7", IDS[:1]),
        ("a.csv", ",input_ids\n0,5\n1,6\n2,7", IDS[:1]),
        ("a.csv", "5.000000000000000000e+00\n1.230000000000000000e+02", [[5, 123]]),
        ("a.jsonl", json_lines({"id": 1, "prompt": TEXTS[0]}, {}, {" Prompt": TEXTS[1]}) + "\n\n", TEXTS),
        ("a.jsonl", json_lines(*({"question": text} for text in TEXTS)), TEXTS),
        ("a.jsonl", json_lines(*TEXTS), TEXTS),
        ("a.json", json.dumps([{"text": text, "label": "x"} for text in TEXTS], indent=2), TEXTS),
        ("a.jsonl", json_lines(*IDS), IDS),
        ("a.json", json.dumps(IDS), IDS),
        ("a.json", json.dumps(IDS[0]), IDS[:1]),
        ("a.jsonl", json_lines({"input_ids": [4, 8, 9], "attention_mask": [0, 1, 1]}), IDS[1:]),
        ("a.jsonl", json_lines({"messages": CHAT}, CHAT), [CHAT, CHAT]),
        ("a.json", json.dumps(CHAT), [CHAT]),
    ],
)
def test_files_read_alike_however_they_are_saved(name, text, expected, encoding, end):
    assert read(name, text.replace("\n", end), encoding) == expected


@given(
    st.lists(st.text(" ab,;\t\"'\né1", max_size=12).map("x".__add__).map(lambda text: text[::-1]), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([["prompt"], ["n", "prompt"], ["prompt", "note"]]),
)
def test_what_the_csv_module_writes_comes_back(prompts, delimiter, quoting, names):
    writer = csv.DictWriter(file := io.StringIO(), names, "1", delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows({"prompt": prompt} for prompt in prompts)
    assert table_prompts(file.getvalue().splitlines(), "a.csv") == prompts


@pytest.mark.parametrize(
    "text",
    ["5,6,7\n8,,9", "5\t6\n8\t\t9", "5\n\n7", '5\n""\n7', "[5, 6]\n[8, , 9]", "input_ids\n8,,9", ",input_ids\n0,\n1,7"],
)
def test_an_empty_cell_between_ids_is_an_error(text):
    with pytest.raises(InputError, match=r"Line 2 .* empty cell"):
        read("a.csv", text)


TYPED = "id,type,question\n1,text,Who?\n2,image,What?"


@pytest.mark.parametrize(
    ("name", "text", "words", "options", "expected"),
    [
        ("a.csv", TYPED, "'id', 'type', 'question'.*--prompt_field", {"field": "Question"}, ["Who?", "What?"]),
        ("a.csv", ",body\n0,text\n1,Hi", "'body'.*--prompt_field", {"field": "body"}, ["text", "Hi"]),
        ("a.csv", "Frage\nWer, wie?\nWas?", "'Frage'.*--prompt_field", {"field": "frage"}, ["Wer, wie?", "Was?"]),
        ("a.csv", "Any wishes?\nNone", "'Any wishes", {"header": True}, ["None"]),
        ("a.csv", "Any wishes?\nMore tea.", "'Any wishes", {"header": True}, ["More tea."]),
        ("a.csv", "Hello\nWell, then\nGo", "--no_header", {"header": False}, ["Hello", "Well, then", "Go"]),
        ("a.csv", "Hello\ntext\nGo", "header or data", {"header": False}, ["Hello", "text", "Go"]),
        ("a.csv", "body\nAudio, text, or both", "'body'", {"field": "body"}, ["Audio, text, or both"]),
        ("a.csv", f'"Grüße, fox"\n{QUOTED}', "--no_header", {"header": False}, TEXTS),
        ("a.csv", f"Grüße, fox;;\n{QUOTED};;", "--no_header", {"header": False}, TEXTS),
        ("a.csv", "My export\nprompt\nHi", "'My export'.*--prompt_field", {"field": "prompt"}, ["Hi"]),
        ("a.csv", "Questions\n\nid,body\n1,Hi", "title.*'id', 'body'", {"field": "body"}, ["Hi"]),
        ("a.csv", "text\nHi\ntext", "Line 3.*repeats", {"field": "text"}, ["Hi", "text"]),
        ("a.csv", "prompt,2024\nHi,5", "header or data", {"field": "prompt"}, ["Hi"]),
        ("a.csv", "0,1,2\n5,6,7\n8,9", "--header or --no_header", {"header": True}, IDS),
        ("a.csv", "0,1,2\n8,9", "--header or --no_header", {"header": False}, [[0, 1, 2], [8, 9]]),
        ("a.csv", "0,5,6\n1,8,9", "index.*--no_header", {"header": False}, [[0, 5, 6], [1, 8, 9]]),
        ("a.jsonl", json_lines({"id": "a", "Body": "b"}), "'Body'.*--prompt_field", {"field": "body"}, ["b"]),
    ],
)
def test_what_is_ambiguous_is_refused_until_a_flag_settles_it(name, text, words, options, expected):
    with pytest.raises(InputError, match=words):
        read(name, text)
    assert read(name, text, **options) == expected


@pytest.mark.parametrize(
    ("name", "text", "field", "words"),
    [
        ("a.csv", TYPED, "text", "no column 'text'.*'question'"),
        ("a.csv", TYPED, "body", "no column 'body'.*'question'"),
        ("a.csv", 'id,tokens\n1,"[5, 6]"', "tokens", "input_ids"),
        ("a.jsonl", json_lines({"prompt": "a"}), "body", "no field 'body'.*'prompt'"),
        ("a.jsonl", json_lines("a"), "body", "no object"),
    ],
)
def test_a_named_field_is_never_replaced_by_another(name, text, field, words):
    with pytest.raises(InputError, match=words):
        read(name, text, field=field)


@given(
    st.lists(st.tuples(*[st.sampled_from(["text", "prompt", "input_ids", "7", "Hi, you"])] * 2), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["kind", ""]),
)
def test_no_cell_below_the_header_is_taken_for_it(rows, delimiter, first_name):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([(first_name, "body"), *rows])
    lines = file.getvalue().splitlines()
    with pytest.raises(InputError, match=r"'body'.*--prompt_field"):
        table_prompts(lines, "a.csv")
    assert table_prompts(lines, "a.csv", "body") == [body for _, body in rows]


def test_a_long_cell_is_read():
    assert read("a.csv", "prompt\n" + "word " * 100_000) == ["word " * 100_000]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "id,body\n1,Hi there", "several columns.*'body'"),
        ("a.csv", "question,answer\nHi,there", "several columns"),
        ("a.csv", "1,text,Who\n2,image,What", "header or data"),
        ("a.csv", "text,Name a river.\nimage,What is this?", "header or data"),
        ("a.csv", "text,Hamlet\ntext,Nile", "header or data"),
        ("a.csv", "id,prompt\n1,Hello\nworld", "Line 3.*fewer cells"),
        ("a.csv", "id,t1,t2\n7,5,6", "'id', 't1'"),
        ("a.csv", "id,prompt\n1,Hi\n2,Well, then", "Line 3.*quotes"),
        ("a.csv", 'prompt\nHi\n"Open\nand on', "line 3.*quote"),
        ("a.csv", "prompt,Prompt\na,b", "several columns named"),
        ("a.csv", "5,6,7\n8,9.5", "Line 2.*9.5"),
        ("a.csv", '5,"6,403",7', "6,403"),
        ("a.csv", "5;6 403;7", "6 403"),
        ("a.csv", "5;6.000;7", "6.000"),
        ("a.csv", "```csv\nprompt\nHi\n```", "code fence"),
        ("a.csv", "prompt\n\n", "empty"),
        ("a.csv", "", "empty"),
        ("a.jsonl", "", "empty"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"', "Line 2.*not valid JSON"),
        ("a.jsonl", json_lines({"prompt": "a"}, {"text": "b"}), "Line 2.*no field 'prompt'"),
        ("a.jsonl", json_lines({"id": "a", "body": "b"}), "no field prompt or text.*'body'"),
        ("a.jsonl", json_lines({"prompt": 3}), "Line 1.*3 in place"),
        ("a.jsonl", json_lines({"input_ids": [1, 2], "attention_mask": [1]}), "attention_mask"),
        ("a.npy", "5,6,7", "not a .npy file"),
    ],
)
def test_unclear_files_are_refused_with_the_cause(name, text, words):
    with pytest.raises(InputError, match=words):
        read(name, text)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([5, 6], np.uint16), [[5, 6]]),
        (np.asfortranarray([[5, 6], [7, 8]], ">i4"), [[5, 6], [7, 8]]),
        (np.array([[[5.0, 6.0]], [[7.0, 8.0]]]), [[5, 6], [7, 8]]),
        (np.array(TEXTS), TEXTS),
    ],
)
def test_arrays_of_ids_and_of_text(array, expected):
    np.save("a.npy", array)
    assert read_prompts(Path("a.npy")) == expected


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array(IDS, object), "unequal length"),
        (np.full((2, 4), 0.5), "--inputs_embeds"),
        (np.ones((2, 2, 2), int), "shape"),
        (np.ones((2, 0), int), "empty"),
    ],
)
def test_other_arrays_are_refused(array, words):
    np.save("a.npy", array)
    with pytest.raises(InputError, match=words):
        read_prompts(Path("a.npy"))


def test_a_blank_text_in_an_array_never_shifts_the_rows_in_silence(caplog):
    np.save("a.npy", np.array(["a", " ", "b"]))
    assert read_prompts(Path("a.npy")) == ["a", "b"] and "Row 2" in caplog.text
    with pytest.raises(InputError, match="Row 2"):
        read_prompts(Path("a.npy"), every_row=True)


def test_a_folder_of_embeddings_is_read_in_the_order_of_its_numbers():
    torch.save(torch.full((1, 3, 4), 10.0, requires_grad=True), "step10.pt")
    torch.save(torch.full((2, 4), 2.0, dtype=torch.bfloat16), "step2.pt")
    np.save("step3.npy", np.pad(np.full((1, 1, 4), 3.0), [(0, 0), (2, 1), (0, 0)]))
    Path("notes.txt").write_text("left alone")
    expected = [np.full((rows, 4), value).tolist() for rows, value in [(2, 2), (1, 3), (3, 10)]]
    assert [prompt.tolist() for prompt in read_embeddings(Path())] == expected


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (MakesAFolder(), "running its code"),
        ({"a": torch.ones(2, 2)}, "holds a dict"),
        (torch.ones(2, 2, dtype=torch.long), "-f"),
        (torch.ones(4), "shape"),
        (torch.zeros(2, 4), "all zeros"),
    ],
)
def test_other_torch_files_are_refused(saved, words):
    torch.save(saved, "a.pt")
    with pytest.raises(InputError, match=words):
        read_embeddings(Path("a.pt"))
    assert not Path("ran").exists()
