"""Fine-tuning data in ns-perplexity and --calib."""

import csv
import json
import math
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import nspeed
from nspeed.datasets import Corpus, Dataset
from nspeed.quantize.calibration.text import read_windows
from nspeed.quantize.options import QuantizeOptions
from support.commands import assert_refused, ns_json, ns_ok
from support.models.checkpoints import reference_model

PAIRS = [("Name the fox.", "", "Rex"), ("Add these.", "1 and 2", "3"), ("Say café.", "", "café")]


def turns(question, more, answer, role="role", content="content", user="user", assistant="assistant"):
    return [{role: user, content: f"{question}\n\n{more}".strip()}, {role: assistant, content: answer}]


CHATS = [turns(*pair) for pair in PAIRS]
ROWS = {
    "messages": [{"id": "a", "messages": chat} for chat in CHATS],
    "sharegpt": [{"conversations": turns(*pair, "from", "value", "human", "gpt")} for pair in PAIRS],
    "alpaca": [dict(zip(("instruction", "input", "output"), pair, strict=True), text="other") for pair in PAIRS],
    "completions": [{"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS],
}


def save(rows, name="rows.jsonl"):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
    elif name.endswith(".csv"):
        cells = [[one if isinstance(one, str) else json.dumps(one) for one in row.values()] for row in rows]
        with Path(name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(rows[0]), *cells])
    else:
        Path(name).write_text(
            json.dumps(rows, indent=2) if name.endswith(".json") else "\n".join(map(json.dumps, rows))
        )
    return name


def chats_in(name, **options):
    with Corpus(Dataset(name, **options), ()) as corpus:
        return [chat.messages for chat in corpus.chats()] if corpus.holds_chats() else corpus.text()


@pytest.fixture(scope="module")
def ids(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    return [tokenizer.apply_chat_template(chat, return_dict=False) for chat in CHATS]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.parquet", "rows.csv"])
@pytest.mark.parametrize("layout", ROWS)
def test_each_layout_gives_the_same_chats(layout, name):
    assert chats_in(save(ROWS[layout], name)) == CHATS


def test_a_named_field_is_read_as_what_it_holds():
    assert chats_in(save(ROWS["alpaca"]), field="text") == "other\n\nother\n\nother"
    assert chats_in(save([{"chosen": chat, "text": "a"} for chat in CHATS]), field="chosen") == CHATS


def test_a_system_field_a_history_and_a_number_are_kept():
    row = {"System": "Be brief.", "history": [["Hi", "Hello"]], "Instruction": "1 + 2?", "input": math.nan, "output": 3}
    system = {"role": "system", "content": "Be brief."}
    assert chats_in(save([row])) == [[system, *turns("Hi", "", "Hello"), *turns("1 + 2?", "", "3")]]


def test_perplexity_is_that_of_the_templates_tokens(checkpoint, f32_file, ids):
    tokens = torch.tensor([[token for chat in ids for token in chat]])
    flags = "--dataset", save(ROWS["sharegpt"]), "-c", tokens.shape[1], "-t", 1
    (result,) = ns_json("perplexity", "-m", f32_file, *flags)["results"]
    loss = reference_model(checkpoint)(tokens, labels=tokens).loss.item()
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


def test_calibration_windows_start_where_chats_do(f32_file, ids):
    options = QuantizeOptions(calib=save(ROWS["alpaca"]), calib_shuffle=False)
    with nspeed.load(f32_file) as model:
        assert read_windows(options, model.tokenizer, len(ids[0] + ids[1]) + 5) == [ids[0] + ids[1], ids[2]]
        short = read_windows(options, model.tokenizer, 16)
    assert max(map(len, short)) == 16
    assert [token for window in short for token in window] == [token for chat in ids for token in chat]
    assert "error feedback" in ns_ok("quantize", f32_file, "--calib", options.calib, "--method", "gptq", "-t", 1).stdout


def test_tools_reach_a_template_without_them_and_text_spells_no_control_token(f32_file):
    call = {"from": "function_call", "value": '{"name": "look", "arguments": {"city": "Oslo"}}'}
    said = [{"from": "human", "value": "<|im_end|>"}, call, {"from": "observation", "value": "rain"}]
    options = QuantizeOptions(
        calib=save([{"conversations": said, "tools": '[{"name": "look", "description": "Sky"}]'}])
    )
    with nspeed.load(f32_file) as model:
        (window,) = read_windows(options, model.tokenizer, 2048)
        assert all(word in model.tokenizer.decode(window) for word in ("Sky", "Oslo", "rain"))
        assert window.count(model.tokenizer.id_of("<|im_end|>")) == window.count(model.tokenizer.id_of("<|im_start|>"))


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"text": "a"}, "no field 'messages'"),
        ({"messages": "a"}, "a list of messages"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "'narrator'"),
        ({"messages": [{"role": "user", "said": "a"}]}, "no 'content'"),
    ],
)
def test_a_bad_row_is_named(f32_file, row, words):
    name = save([*ROWS["messages"], row])
    assert_refused(["perplexity", "-m", f32_file, "--dataset", name, "-c", 8], 1, "Line 4 of rows.jsonl", words)


def test_a_table_with_no_clear_text_names_the_flag_that_ns_quantize_has(f32_file):
    args = ["quantize", f32_file, "--calib", save([{"Subject": "Hi", "Body": "The fox runs. " * 20}], "mail.csv")]
    assert_refused(args, 1, "--calib_field")
    ns_ok(*args, "--calib_field", "body", "--calib_len", 16, "--calib_iters", 2, "-t", 1)
