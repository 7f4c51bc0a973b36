"""Each flag reaches the search that it names. The searches themselves are tested with the runtime."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import nspeed
from support.commands import assert_refused, ns_json, ns_ok
from support.models.checkpoints import reference_logits, reference_model

PROMPT = "Once upon a time"
ROWS = [[40, 41, 42, 43], [50, 51], [60, 0, 61]]


@pytest.fixture(scope="module")
def reference(checkpoint):
    return reference_model(checkpoint)


@pytest.fixture(scope="module")
def ids(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint).encode(PROMPT)


@pytest.fixture
def run(f32_file):
    return lambda *flags: ns_json("run", "-m", f32_file, "-t", 1, *flags)["results"]


def as_flags(options):
    return [word for name, value in options.items() for word in [f"--{name}", value][: 1 if value is True else 2]]


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 24, "repetition_penalty": 1.5},
        {"max_length": 40, "no_repeat_ngram_size": 1},
        {"max_new_tokens": 8, "num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "num_return_sequences": 2},
    ],
)
def test_flags_mean_what_transformers_options_do(run, reference, ids, options):
    (result,) = run("-p", PROMPT, *as_flags(options))
    expected = reference.generate(torch.tensor([ids]), **options)[:, len(ids) :].tolist()
    assert [one["token_ids"] for one in result.get("sequences", [result])] == expected


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "seed": 3, "temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.1},
        {"penalty_alpha": 0.6, "top_k": 3},
    ],
)
def test_sampling_and_contrastive_flags_give_the_apis_tokens(run, f32_file, options):
    with nspeed.load(f32_file, threads=1) as model:
        expected, greedy = (model.generate(PROMPT, max_new_tokens=16, **one).token_ids for one in (options, {}))
    assert run("-p", PROMPT, "-n", 16, *as_flags(options))[0]["token_ids"] == expected != greedy


def test_ids_that_end_the_output(run):
    plain = run("-p", PROMPT, "-n", 8)[0]["token_ids"]
    first = ["-p", PROMPT, "-n", 8, "--eos_token_id", f"0,{plain[0]}"]
    assert [run(*first)[0][key] for key in ("token_ids", "finish_reason")] == [plain[:1], "eos"]
    assert len(run(*first, "--min_new_tokens", 3)[0]["token_ids"]) > 3
    (stopped,) = run("-p", PROMPT, "-n", 8, "--stop_token_ids", f"{plain[1]}, {plain[2]}", "--stop_token_ids", 0)
    assert (stopped["token_ids"], stopped["finish_reason"]) == (plain[:3], "stop")


def test_log_probabilities_are_transformers(run, checkpoint, ids):
    (result,) = run("-p", PROMPT, "-n", 3, "--logprobs", "--prompt_logprobs")
    whole = ids + result["token_ids"]
    table = torch.tensor(reference_logits(checkpoint, whole)).log_softmax(-1)
    expected = [table[place, token].item() for place, token in enumerate(whole[1:])]
    assert result["prompt_logprobs"] + result["logprobs"] == pytest.approx([None, *expected], abs=1e-4)


def test_keep_goes_on_past_the_context(run):
    for flags in (["--keep", 0], ["--keep", -1], ["--shift-roped-k"]):
        assert len(run("-p", PROMPT, "-c", 16, "-n", 30, "--min_new_tokens", 30, *flags)[0]["token_ids"]) == 30


def test_drafts_guess_and_change_nothing(run, f32_file, int4_file):
    args = ["-p", PROMPT, "--regex", "(xyz){20}"]  # A random model repeats nothing unless it has to.
    for draft in ("lookup", int4_file):
        document = ns_json("run", "-m", f32_file, "-t", 1, *args, "--draft", draft)
        assert document["results"] == run(*args)
        assert document["timings_by_prompt"][0]["drafted_tokens"] > 0


def test_constraints(run):
    Path("schema.json").write_text('{"enum": ["ja", "größer"]}', encoding="utf-16")
    assert json.loads(run("-p", PROMPT, "--json_schema", "schema.json")[0]["text"]) in ("ja", "größer")
    assert re.fullmatch("[0-9]{3}", run("-p", PROMPT, "--regex", "[0-9]{3}")[0]["text"])


def test_many_prompts_keep_their_order_and_their_outputs(run, f32_file):
    prompts = [f"{number} fox " * (1 + number % 4) for number in range(19)]
    Path("a.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    with nspeed.load(f32_file, threads=1) as model:
        alone = [model.generate(prompt, max_new_tokens=4).text for prompt in prompts]
    args = ["run", "-m", f32_file, "-t", 1, "-f", "a.jsonl", "-n", 4, "--batch_size", 2]
    document = ns_json(*args)
    assert [result["text"] for result in document["results"]] == alone
    assert len(document["timings_by_prompt"]) == len(prompts)
    assert ns_ok(*args).stdout_bytes.decode() == "\n\n".join(alone) + "\n"


def test_all_sequences_are_printed(run, f32_file):
    args = ["-p", PROMPT, "-n", 4, "--num_beams", 3, "--num_return_sequences", 2]
    texts = [one["text"] for one in run(*args)[0]["sequences"]]
    assert ns_ok("run", "-m", f32_file, "-t", 1, *args).stdout_bytes.decode() == "\n\n".join(texts) + "\n"


def test_a_system_message_opens_the_chats_of_a_file(run):
    Path("a.jsonl").write_text('"Hi"\n[{"role": "user", "content": "Hi"}]')
    flags = ["--system", "Be brief.", "-n", 2]
    assert run("-f", "a.jsonl", *flags) == run("-p", "Hi", *flags) * 2


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("pad", "width", "flags"), [(0, 4, []), (0, 7, []), (-100, 5, []), (9, 5, ["--pad_token_id", 9])]
)
def test_padded_ids_run_as_if_they_had_no_padding(run, side, pad, width, flags):
    fillers = [[pad] * (width - len(row)) for row in ROWS]
    np.save("a.npy", [fill + row if side == "left" else row + fill for row, fill in zip(ROWS, fillers, strict=True)])
    assert [result["prompt_token_ids"] for result in run("-f", "a.npy", "-n", 1, *flags)] == ROWS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,5,6", [[0, 5, 6]]),
        ("0,5,6\n0,0,7", [[0, 5, 6], [0, 7]]),
        ("5,6,0\n7,0,0", [[5, 6, 0], [7, 0]]),
        ("0,0,5\n7,0", [[0, 0, 5], [7, 0]]),
    ],
    ids=["one-row", "bos-in-every-row", "eos-in-every-row", "ragged"],
)
def test_special_tokens_that_are_meant_stay(run, text, expected):
    Path("a.csv").write_text(text)
    assert [result["prompt_token_ids"] for result in run("-f", "a.csv", "-n", 1)] == expected


def test_what_an_attention_mask_keeps_is_not_padding(run):
    rows = [[5, 6, 0], [7, 8, 9]]
    Path("a.json").write_text(json.dumps([{"input_ids": row, "attention_mask": [1, 1, 1]} for row in rows]))
    assert [result["prompt_token_ids"] for result in run("-f", "a.json", "-n", 1)] == rows


def test_a_first_row_can_be_called_data(run):
    Path("a.csv").write_text("0,1,2\n5,6")
    assert [result["prompt_token_ids"] for result in run("-f", "a.csv", "--no-header", "-n", 1)] == [[0, 1, 2], [5, 6]]


def test_only_trusted_messages_spell_special_tokens(run, f32_file):
    with nspeed.load(f32_file, threads=1) as model:
        (eos, *_) = model.tokenizer.eos_token_ids
        args = ["-p", model.tokenizer.decode([eos]), "-n", 1]
    (plain,), (trusted,) = run(*args, "--chat"), run(*args, "--chat", "--allow_special_tokens")
    assert trusted["prompt_token_ids"].count(eos) == plain["prompt_token_ids"].count(eos) + 1
    assert_refused(["run", "-m", f32_file, *args, "--allow_special_tokens"], 2, "only to chats")


def test_embeddings_give_what_their_tokens_do(run, reference):
    table = reference.get_input_embeddings().weight.detach()
    Path("folder").mkdir()
    for number, row in enumerate(ROWS):
        torch.save(table[row][None], f"folder/{number}.pt")
    np.save("a.npy", torch.nn.utils.rnn.pad_sequence([table[row] for row in ROWS], batch_first=True).numpy())
    expected = [reference.generate(torch.tensor([row]), max_new_tokens=5)[0, len(row) :].tolist() for row in ROWS]
    for path, count in [("folder", 3), ("a.npy", 3), ("folder/0.pt", 1)]:
        assert [result["token_ids"] for result in run("--inputs_embeds", path, "-n", 5)] == expected[:count]


def test_a_neural_speed_command_line_runs(run, f32_file, checkpoint):
    theirs = ["--model_name", "llama", "--tokenizer", checkpoint, "-c", 512, "-b", 1024, "--color", "--seed", 12]
    result = ns_ok("run", "-m", f32_file, "-p", PROMPT, "-n", 24, "--repeat_penalty", 1.5, *theirs)
    assert result.stdout_bytes.decode() == run("-p", PROMPT, "-n", 24, "--repetition_penalty", 1.5)[0]["text"] + "\n"
    assert "--model_name is not needed" in result.stderr
    assert "--seed is not needed" in result.stderr


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["-p", "a", "--temperature", 0.7, "--penalty_alpha", 0.5], "temperature"),
        (["-p", "a", "--do_sample", "--top_p", "nan"], "top_p"),
        (["-p", "a", "--num_beams", 2, "--draft", "lookup"], "draft"),
        (["-p", "a", "-n", 2, "--max_length", 9], "not both"),
        (["-p", "a", "--logprobs"], "--json"),
        (["-p", "a", "--numa", "on"], "interleave"),
        (["-p", "a", "--stop_token_ids", "x"], "token ids"),
        (["-p", "a", "--pad_token_id", 0], "--pad_token_id"),
        (["-p", "a", "--encoding", "cp1251"], "--encoding"),
        (["-f", "ids.csv", "--encoding", "klingon"], "klingon"),
        (["-p", "a", "--prompt_field", "body"], "-f"),
        (["-f", "a.txt", "--prompt_field", "body"], "--prompt_field"),
        (["-f", "a.jsonl", "--no_header"], "--no_header"),
        (["-f", "ids.csv", "--prompt_field", "body", "--no_header"], "not both"),
        (["-f", "ids.csv", "--chat"], "token ids"),
        (["-f", "ids.csv", "-i"], "plain text"),
        (["-p", "a", "--inputs_embeds", "a.npy"], "not both"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_looked_for(flags, word):
    Path("ids.csv").write_text("5,6")
    assert_refused(["run", "-m", "absent.gguf", *flags], 2, word)


@pytest.mark.parametrize(
    ("flag", "name", "text", "words"),
    [
        ("-f", "a.csv", "5,6\n7,9999", ["Prompt 2 of 2", "9999"]),
        ("-f", "a.csv", "5,6\n0,0", ["Row 2", "padding"]),
        ("--inputs_embeds", "a.txt", "5", ["a.txt", ".npy"]),
        ("--json_schema", "a.json", "{oops", ["a.json", "JSON"]),
    ],
)
def test_bad_files_print_no_text(f32_file, flag, name, text, words):
    Path(name).write_text(text)
    assert_refused(["run", "-m", f32_file, flag, name], 1, *words)


@pytest.mark.parametrize("flag", [["--temperature", 1], ["--top_p", 1], ["--min_p", 0.001], ["--top_k", 40]])
def test_a_sampling_flag_samples_unless_the_temperature_is_zero(f32_file, flag):
    def text(*flags):
        return ns_ok("run", "-m", f32_file, "-p", "Hi", "-n", 20, "--seed", 1, *flags).stdout

    assert text(*flag) == text(*flag, "--do_sample") != text() == text(*flag, "--do_sample", "--temperature", 0)
