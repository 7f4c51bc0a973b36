import json
from pathlib import Path

import datasets
import numpy as np
import pytest

import nspeed
from support.commands import assert_refused, ns, ns_json, ns_ok
from support.models.checkpoints import reference_logits

PASSAGES = ["Once upon a time", "The quick brown fox\n\njumps over the dog", "Hello, said the user"]
CHOICE_TASK = """
task: animals
dataset_path: json
dataset_kwargs: {data_files: {test: animals.jsonl, train: animals.jsonl}, cache_dir: data-cache}
output_type: multiple_choice
test_split: test
fewshot_split: train
doc_to_text: "Q: {{question}}"
doc_to_choice: [fox, lazy dog]
doc_to_target: answer
metric_list: [{metric: acc}]
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def write_task(definition=CHOICE_TASK):
    write_rows("animals.jsonl", [{"question": f"Who is {n}?", "answer": n % 2} for n in range(4)])
    Path("tasks").mkdir()
    Path("tasks/animals.yaml").write_text(definition)
    return "--include_path", "tasks", "--tasks", "animals"


def test_lambada_scores_the_last_word_of_each_passage(checkpoint, f32_file):
    file = write_rows("passages.jsonl", [{"text": text} for text in PASSAGES])
    report = ns_json("eval", "-m", f32_file, "--lambada", file, "--limit", 2, "--samples", "-t", 1)
    expected = []
    with nspeed.load(f32_file, threads=1) as model:
        for text in PASSAGES[:2]:
            ids, start = model.tokenizer.encode(text), len(model.tokenizer.encode(text.rpartition(" ")[0]))
            logits = reference_logits(checkpoint, ids)[start - 1 : -1]
            expected.append((logits[range(len(logits)), ids[start:]] - np.logaddexp.reduce(logits, axis=1)).sum())
    samples = report["samples"]["lambada_openai"]
    assert [sample["doc"]["text"] for sample in samples] == PASSAGES[:2]
    np.testing.assert_allclose([sample["perplexity"] for sample in samples], expected, atol=2e-4)
    rows = {row["metric"]: row for row in report["results"]}
    assert rows["perplexity"]["value"] == pytest.approx(np.exp(-np.mean(expected)), rel=1e-3)
    assert (rows["acc"]["value"], rows["acc"]["examples"]) == (0, 2)


def test_passages_past_the_limit_are_not_read(int4_file):
    Path("long.txt").write_bytes("Once upon a time\n\n".encode("utf-16-le") * 2000 + b"\xff")
    file = ["--lambada", "long.txt", "--encoding", "utf-16-le"]
    results = ns_json("eval", "-m", int4_file, "-t", 1, *file, "--limit", 2)["results"]
    assert {row["examples"] for row in results} == {2}


def test_one_example_has_no_standard_error(int4_file):
    Path("passages.txt").write_text("\n".join(PASSAGES[::2]))
    table = ns_ok("eval", "-m", int4_file, "--lambada", "passages.txt", "--limit", 1, "-t", 1).stdout
    assert table.splitlines()[-1].split() == ["lambada_openai", "acc", "none", "0", "1", "0.0000", "-"]


def test_a_local_task_runs_with_examples_in_a_chat(f32_file):
    flags = ("--num_fewshot", 2, "--chat", "--system", "Be brief.", "--samples", "-t", 1)
    report = ns_json("eval", "-m", f32_file, *write_task(), *flags)
    (row,), samples = report["results"], report["samples"]["animals"]
    assert (row["task"], row["metric"], row["num_fewshot"], row["examples"]) == ("animals", "acc", 2, 4)
    prompt = samples[0]["arguments"][0][0]
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert prompt.count("<|im_start|>assistant") == 3
    chosen = [np.argmax([score for score, _ in sample["filtered_resps"]]) for sample in samples]
    assert row["value"] == np.mean(np.equal(chosen, [0, 1, 0, 1]))


def test_a_task_that_runs_generated_code_needs_consent(f32_file):
    flags = ("eval", "-m", f32_file, *write_task(CHOICE_TASK + "unsafe_code: true\n"), "-t", 1)
    ns_ok(*flags, "--confirm_run_unsafe_code")
    result = ns(*flags)
    assert (result.exit_code, "--confirm_run_unsafe_code" in result.stderr) == (2, True)


def test_bad_input_is_named(f32_file):
    command = ("eval", "-m", f32_file, "-t", 1)
    assert_refused(command, 2, "--tasks", "--lambada")
    assert_refused((*command, "--lambada", "x", "--samples"), 2, "--json")
    assert_refused((*command, "--lambada", "absent.jsonl"), 1, "absent.jsonl", "does not exist")
    assert_refused((*command, "--lambada", write_rows("empty.jsonl", [])), 1, "no passages")
    assert_refused((*command, "--lambada", write_rows("one.jsonl", [{"text": "Word"}])), 1, "Passage 1")
    assert_refused((*command, "--tasks", "x", "--include_path", "absent"), 1, "absent", "not a folder")
    flags = write_task(CHOICE_TASK.replace("animals.jsonl", "absent.jsonl"))
    assert_refused((*command, *flags), 1, "could not load", "absent.jsonl")


@pytest.mark.slow
def test_an_unknown_task_gets_a_suggestion(f32_file):
    """Slow because the harness reads all of its task files."""
    assert_refused(("eval", "-m", f32_file, "--tasks", "helaswag"), 2, "helaswag", "hellaswag")
